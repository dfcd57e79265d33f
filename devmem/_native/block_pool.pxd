cimport cython
from libc.stdint cimport SIZE_MAX, UINT64_MAX, uint64_t

from .counters cimport DeviceTotals
from .linked_list cimport Link


cdef extern from "blocks.h":
    cdef cppclass Block:
        Block() except +
        size_t size, offset, surplus
        uint64_t segment_number, stamp
        void *segment
        void *free_list
        Block *before
        Block *after
        Block *below
        bint binned
        Link age

    cdef cppclass FreeIndex:
        void set_class_count(size_t count) except +
        void add(Block *block)
        void remove(Block *block)
        Block *smallest(size_t size)
        Block *next(Block *block)

    const size_t MAX_CLASSES "FreeIndex::MAX_CLASSES"
    bint fits_better(Block *a, Block *b)


cdef enum:
    BIN_COUNT = 256


cdef struct Fit:
    # Which free blocks a request accepts.
    size_t size
    bint small  # Whether to look in small segments or in large ones.
    size_t max_busy_unit  # The largest `unit` of a segment that has other blocks in use,
    size_t max_idle_unit  # and of one that has none.
    bint recurring_only
    uint64_t max_stamp
    size_t patience  # How many blocks that are large enough to pass over, before giving up.
    bint whole  # Whether the block is a whole segment. Its memory is then asked, with the next three fields.
    size_t queue
    bint is_queue_named, may_wait


cdef inline Fit any_fit(size_t size, bint small, size_t max_unit) noexcept:
    """For a part of any segment that was fetched for up to `max_unit` bytes."""
    return Fit(size, small, max_unit, max_unit, False, UINT64_MAX, SIZE_MAX, False, 0, False, False)


cdef class WholeMemory:
    cdef bint is_free_for(self, size_t queue, bint is_queue_named, bint may_wait) noexcept
    cdef object handle(self, allocation)
    cdef bint copy_now(self, allocation, void *host, size_t offset, size_t nbytes, bint is_upload) except -1
    cdef int disown(self) except -1
    cdef void end_lease(self, int closed_at) noexcept
    cdef int keep_for_holders(self, allocation) except -1
    cdef bint end_idle_lease(self) noexcept


@cython.final
@cython.no_gc
cdef class Segment:
    cdef public object memory
    cdef readonly size_t size, unit
    cdef readonly bint recurring
    cdef size_t address  # CUDA's back end caches the address of `memory` here. 0 until then.
    cdef bint small
    cdef Py_ssize_t users
    cdef uint64_t number
    cdef void *pool
    cdef Block *first
    cdef Link link, idle_link

    cdef inline void add_users(self, Py_ssize_t count) noexcept:
        self.users += count  # On a cast pointer, Cython would take a reference for `+=`.


cdef class FreeList:
    cdef readonly bint reusable
    cdef readonly uint64_t stamp
    cdef size_t queue_id, queue_address
    cdef bint may_capture
    cdef FreeIndex small, large
    cdef Link by_age, binned_small, binned_large
    cdef Block **bins
    cdef Link link
    cdef int set_class_count(self, size_t count) except -1


cdef class BlockPool:
    cdef readonly DeviceTotals totals
    cdef readonly size_t reserved, in_use, surplus
    cdef public bint keeps_whole
    cdef public size_t peak, limit, allowance
    cdef public size_t small_size, busy_ratio, idle_ratio, max_surplus, headroom
    cdef public double slack
    cdef FreeList ready
    cdef Link segments, idle, reusable_lists, pending_lists
    cdef Block *spares
    cdef uint64_t segment_count

    cdef inline int prepare(self) except -1:
        """Allocate the structs that the next change may need, so that it cannot fail half way."""
        cdef Block *block
        while self.spares == NULL or self.spares.below == NULL:
            block = new Block()
            block.below, self.spares = self.spares, block
        return 0

    cpdef size_t ceiling(self, size_t size) noexcept
    cdef Fit usual_fit(self, size_t size) noexcept
    cdef Block *take_whole(self, FreeList own, size_t size, bint is_queue_named, bint may_wait) noexcept
    cdef Block *take_block(self, FreeList own, size_t size) noexcept
    cdef Block *take_best_fit(self, FreeList own, size_t size) noexcept
    cdef Block *take_fitting(self, FreeList own, Fit *fit) noexcept
    cdef Block *take_from(self, FreeList source, Fit *fit) noexcept
    cdef Block *add_segment(self, Segment segment, size_t size) except? NULL
    cdef void give_block(self, Block *block, FreeList target) noexcept
    cdef void give_quiet_block(self, Block *block) noexcept

cimport cython
from libc.stdint cimport int64_t

from .blocks cimport Block, FreeList, Segment, Shelf
from .ledger cimport Account

cdef int64_t SMALL, _SPLIT_RATIO, _IDLE_SPLIT_RATIO


@cython.final
cdef class Heap:
    cdef public object arena, device, index, current_index, current_queue, usual_lane, usual_queue, _last_tag
    cdef public Account account
    cdef public bint caching
    cdef public int64_t limit, reserved, in_use, peak
    cdef public dict segments
    cdef public dict _quick, _pending
    cdef public list _large_keys
    cdef FreeList _large, _small
    cdef public Shelf _shelf

    @cython.locals(shelf=Shelf)
    cdef _clear(self)
    @cython.locals(shelf=Shelf, block=Block)
    cpdef Block pop_quick(self, int64_t size, lane)
    cdef bint push_quick(self, Block block) except -1
    cdef void occupy(self, Block block, lease) noexcept
    cdef void _vacate(self, Block block) noexcept
    cpdef Block find(self, int64_t size, lane)
    @cython.locals(shelf=Shelf, segment=Segment)
    cdef give(self, Block block, lane, others)
    @cython.locals(block=Block)
    cpdef Block find_where(self, int64_t size, lane, allowed)
    @cython.locals(block=Block)
    cpdef Block find_behind(self, int64_t size, lane)
    cdef bint _suits(self, Segment segment, int64_t size) except -1
    @cython.locals(block=Block, free=FreeList, index=Py_ssize_t)
    cdef Block _fit(self, int64_t size, lane)
    @cython.locals(rest=Block)
    cdef Block _cut(self, Block block, int64_t size, lane)
    cdef FreeList _free(self, bint small)
    @cython.locals(before=Block, after=Block, free=FreeList)
    cdef Block _release(self, Block block)
    cdef bint _joins(self, Block block, Block other) except -1
    cdef void _absorb(self, Block block, Block after) noexcept
    @cython.locals(shelf=Shelf, block=Block, below=Block)
    cdef _flush(self, list keys)
    @cython.locals(block=Block)
    cdef _poll(self, int patience)
    @cython.locals(block=Block)
    cdef list _sweep(self, asking)
    cdef bint _is_quiet(self, Segment segment, lane) except -1
    @cython.locals(block=Block)
    cpdef drop(self, Segment segment)
    @cython.locals(block=Block, gap=Block)
    cdef _relink(self, Segment segment, fences)

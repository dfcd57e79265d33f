cimport cython
from cpython.ref cimport PyObject

from .block_pool cimport Block, BlockPool, FreeList, Segment, WholeMemory
from .counters cimport DeviceTotals, ProcessTotals, SiteTotals
from .linked_list cimport Link
from .sites cimport CallSite
from .stacks cimport StackTotals


cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing()


cpdef enum State:
    NEW  # It has no block yet.
    OPEN  # A buffer owns it. While it is spilled, it has a `host_copy` and no block.
    HELD  # Only arrays or handles own it. It counts as live.
    RETAINED  # It was closed, but an array or handle still holds it.
    EXTERNAL  # A library made it by itself, and devmem only counts it.
    FREED
    RETURNING  # It holds the block that a spilled allocation is coming back to, and is not counted.


cdef class AllocationList:
    cdef Link members


@cython.final
cdef class NativePool(BlockPool):
    cdef readonly ProcessTotals process
    cdef readonly bint closed
    cdef readonly object source, policy, owner
    cdef public bint caching, has_limit
    cdef bint is_observed
    cdef object capture_probe, wrap, __weakref__
    cdef size_t rounding
    cdef readonly bint spills
    cdef readonly long long movable_bytes, spilled_bytes
    cdef Link members, movable  # Each allocation is in one of the two.
    cdef object device_index, current_device, current_queue
    cdef FreeList default_list, last_list
    cdef dict known_lists, aliases
    cdef readonly dict quarantined

    cdef inline bint is_current(self) except -1:
        """Whether it is open, and on the library's current device where there is such a thing."""
        if self.closed or self.process.forked:
            return False
        return self.current_device is None or self.is_on_current_device()

    cdef inline bint knows(self, queue) except -1:
        """Whether `known_list` finds a list. For the last queue used, other modules need make no call."""
        if self.last_list is not None and self.last_list.queue_id == <size_t><void *>queue:
            return True
        return self.known_list(queue) is not None

    cdef bint is_on_current_device(self) except -1
    cdef FreeList known_list(self, queue)
    cdef Allocation request(self, size_t nbytes, queue, CallSite site, label, State state)
    cdef inline int _set_queue(self, Allocation allocation, queue, bint is_default) except -1
    cdef inline int serve(self, Allocation allocation, error) except -1
    cdef int _serve_slowly(self, Allocation allocation, error, bint is_guarded, bint served) except -1
    cdef inline Block *_take(self, Allocation allocation, size_t size) noexcept
    cdef inline size_t _size_for(self, Allocation allocation) except? 0
    cdef inline bint _attach(self, Allocation allocation, Block *block) except -1


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Allocation:
    cdef readonly State state
    cdef readonly size_t nbytes
    cdef readonly long long serial
    cdef readonly CallSite site, closed_at
    cdef readonly object label, stack
    cdef readonly SiteTotals totals
    cdef readonly StackTotals stack_totals
    cdef readonly unsigned long thread  # The one that counted it, if it has a stack.
    cdef readonly size_t address  # Of an external allocation, where the library tells it.
    cdef readonly FreeList free_list
    cdef readonly object queue
    cdef readonly AllocationList scope
    cdef public bint exposed
    cdef public str advice
    cdef public object last_transfer, first_work, guards
    cdef readonly object host_copy
    cdef readonly bint is_movable
    cdef long long uses
    cdef public long long returns
    cdef readonly bint is_lent
    cdef long long _queue_stamp  # The process's, when this last asked which queues have been current.
    cdef readonly size_t front
    cdef size_t padding  # The guard bytes on both sides together.
    cdef readonly NativePool pool
    cdef Block *block
    cdef WholeMemory leased  # The block's memory, once a handle has been made of it.
    cdef bint owns_lease  # Whether the buffer still counts among that memory's holders.
    cdef size_t credit  # What the pool's allowance was raised by, as the block counts on another device.
    cdef readonly State first_state
    cdef long long _joined_at  # The process's latest serial when it joined its scope.
    cdef Link _pool_link, _scope_link
    # Each of these three holds the allocation, and clears the pointer as it dies.
    cdef PyObject *_keepalive
    cdef PyObject *_revocable
    cdef PyObject *_loan

    cpdef int check_open(self) except -1
    cpdef int close(self, CallSite site) except -1
    cpdef int check_guards(self) except -1
    cpdef int move_to(self, AllocationList scope) except -1
    cpdef RevocableHandle revocable(self, handle)
    cdef Keepalive keepalive(self)
    cdef Keepalive begin_use(self)
    cdef inline void _set_movable(self, bint is_movable) noexcept
    cdef void _count_spilled(self, long long sign) noexcept
    cpdef Loan lend(self)
    cdef inline void _set_lent(self, bint is_lent) noexcept
    cpdef bint is_only_on(self, queue) noexcept
    cpdef int note_switches(self) except -1
    cdef void end_external(self) noexcept
    cdef int owner_died(self) except -1
    cdef inline int _let_go(self, CallSite closed_at) except -1
    cdef int _let_go_on_current_queue(self, CallSite closed_at) except -1
    cdef int _note_queues(self) except -1
    cdef int _note_current_queue(self) except -1
    cdef inline int _settle(self, CallSite closed_at) except -1
    cdef void _move_block(self, DeviceTotals device, size_t credit) noexcept
    cdef inline void _take_off_the_books(self, bint leaked) noexcept
    cdef inline int _free(self, bint leaked, bint by_close) except -1


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Keepalive:
    cdef readonly Allocation allocation


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Loan:
    cdef Keepalive _keepalive


@cython.final
@cython.no_gc_clear
cdef class RevocableHandle:
    cdef readonly Allocation allocation
    cdef list events
    cdef object _handle
    cdef Keepalive _keepalive
    cpdef get(self)


cpdef Keepalive track_external(totals, size_t nbytes, size_t address=*, list calls=*, long long invocation=*)

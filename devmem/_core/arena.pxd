cimport cython
from libc.stdint cimport int64_t

from . cimport capi
from .blocks cimport Block
from .gate cimport Gate
from .heap cimport Heap
from .lease cimport Lease
from .ledger cimport Ledger, Tally
from .places cimport Places

cdef bint COMPILED
cdef Gate gate
cdef Ledger ledger
cdef Places places
cdef list debugging
cdef object MAX_BYTES


@cython.final
cdef class Arena:
    cdef readonly object context, supply, wrap
    cdef readonly Heap heap
    cdef readonly bint closed
    cdef int64_t _rounding
    cdef dict _checked
    cdef object __weakref__

    cdef bint is_current(self) except -1
    cpdef lane(self, queue)
    cdef checked_lane(self, queue)
    @cython.locals(size=int64_t, taken=bint)
    cdef take(self, Lease lease, lane, error)
    @cython.locals(tally=Tally, block=Block)
    cpdef bint take_quickly(self, Lease lease, lane, int64_t size) except -1
    cpdef bint take_cached(self, Lease lease, lane, int64_t size) except -1


@cython.final
cdef class Shortcut:
    cdef public Arena arena
    cdef readonly dict by_queue


@cython.final
cdef class Allocator:
    cdef Arena _arena
    cdef object _lane, _queue, _reopen, _error

    @cython.locals(lease=Lease)
    cdef _serve(self, Arena arena, lane, int64_t nbytes)

cimport cython
from libc.stdint cimport int64_t

from . cimport capi
from .blocks cimport Block
from .gate cimport Gate
from .heap cimport Heap
from .ledger cimport Ledger, Tally
from .places cimport Place

cdef bint COMPILED
cdef Gate gate
cdef Ledger ledger


@cython.final
cdef class Token:
    cdef object __weakref__


cpdef new_token()


@cython.final
cdef class Grip:
    cdef readonly Lease lease
    cdef readonly object token, handle


@cython.final
cdef class Lease:
    cdef readonly Heap heap
    cdef readonly object lane, others, label, hold
    cdef public object owner, stack
    cdef readonly int64_t nbytes, serial
    cdef readonly Place place, closed_at
    cdef readonly bint retained
    cdef public bint exposed
    cdef public Block block
    cdef public Tally tally
    cdef readonly Grip grip
    cdef readonly dict scope

    cdef void start(self, Heap heap, lane, int64_t nbytes, Place place, label) noexcept
    cpdef void occupy(self, Block block, Tally tally) noexcept
    cpdef bint accept(self, Block block) except -1
    cpdef check(self)
    cdef watch(self)
    @cython.locals(grip=Grip)
    cpdef Grip pin(self)
    cpdef note(self, lane)
    cpdef use(self, lane)
    cdef _note_current(self)
    @cython.locals(returned=bint)
    cpdef close(self, Place place)
    cdef void _revoke(self) noexcept
    cdef finalize(self)
    cpdef bint return_quickly(self) except -1
    cdef void _finish(self) noexcept
    cpdef void move_to(self, dict scope) noexcept

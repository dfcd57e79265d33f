cimport cython
from libc.stdint cimport int64_t

from . cimport capi
from .arena cimport Arena
from .lease cimport Lease
from .places cimport Places

cdef bint COMPILED
cdef Places places
cdef object OutOfMemoryError, _BYTE, _BYTE_DTYPE, _PLAIN_LENGTH, _captures, _running_loop, get_ident
cdef object _alive, _dead
cdef dict _SCALARS

cdef _current_task()


@cython.final
cdef class Capture:
    cdef readonly dict leases
    cdef public bint open
    cdef readonly Capture parent
    cdef object _thread, _task

    @cython.locals(capture=Capture)
    cpdef Capture nearest_open(self)
    cdef bint is_mine(self) except -1


@cython.locals(capture=Capture)
cpdef Capture current_capture()


cdef class Owner:
    cdef readonly Arena _arena
    cdef readonly Lease _lease
    cdef readonly object _shape, _dtype
    cdef object __weakref__

    @cython.locals(nbytes=int64_t, lease=Lease)
    cdef _start(self, Arena arena, shape, dtype, queue, label)

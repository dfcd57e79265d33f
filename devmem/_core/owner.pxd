cimport cython
from libc.stdint cimport int64_t

from . cimport capi
from .arena cimport Arena
from .lease cimport Lease
from .places cimport Places

cdef bint COMPILED
cdef Places places
cdef object OutOfMemoryError, _BYTE, _PLAIN_COUNT, _captures, _running_loop, get_ident
cdef object _alive, _dead
cdef tuple _BYTE_ROW
cdef dict _NUMBERS

@cython.locals(row=tuple)
cdef tuple _plain_number(dtype)
@cython.locals(count=int64_t, length=int64_t)
cdef int64_t _plain_count(shape) except -2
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

    @cython.locals(row=tuple, count=int64_t, nbytes=int64_t, lease=Lease)
    cdef _start(self, Arena arena, shape, dtype, queue, label)

cimport cython

from . cimport capi

cdef bint COMPILED
cdef int _OURS, _PLUMBING, _LIBRARY, _USERS
cdef Py_ssize_t _SLOTS


@cython.final
cdef class Place:
    cdef readonly object code, file, line, function, key
    cdef readonly int offset, origin
    cdef public object tally
    cdef public int countdown


@cython.final
cdef class Places:
    cdef Place _nowhere
    cdef list _cache

    @cython.locals(place=Place, offset=int)
    cpdef Place caller(self, int depth)
    cpdef Place user(self)
    @cython.locals(place=Place, fallback=Place, offset=int, slot=size_t)
    cdef Place _search(self, frame, int wanted)

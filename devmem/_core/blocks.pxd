cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Segment:
    cdef public object memory
    cdef public int64_t size, number, unit, users
    cdef public bint small, shared, recurring
    cdef public Block first
    cdef public dict taken


@cython.final
cdef class Block:
    cdef public Segment segment
    cdef public int64_t offset, size
    cdef public Block before, after, below
    cdef public Shelf shelf
    cdef public object lease, view
    cdef public object lane, fences
    cdef public bint free


@cython.final
cdef class Shelf:
    cdef public object lane
    cdef public int64_t size
    cdef public Block top


@cython.final
cdef class FreeList:
    cdef readonly list blocks

    @cython.locals(low=Py_ssize_t, high=Py_ssize_t, middle=Py_ssize_t, block=Block, is_before=bint)
    cdef Py_ssize_t position(self, int64_t size, int64_t number, int64_t offset) except -1
    cdef add(self, Block block)
    cdef remove(self, Block block)

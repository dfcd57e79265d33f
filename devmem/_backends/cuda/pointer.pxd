cimport cython

from devmem._core.blocks cimport Block
from devmem._core.lease cimport Lease

cdef object MemoryPointer, Sighting, new_token


@cython.final
cdef class Watcher:
    cdef readonly object inner
    cdef object _accounts


@cython.locals(block=Block)
cpdef pointer_to(Lease lease, token)

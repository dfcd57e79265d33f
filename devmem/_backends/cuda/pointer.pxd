cimport cython

from devmem._core.blocks cimport Block
from devmem._core.lease cimport Lease

cdef object MemoryPointer


@cython.locals(block=Block)
cpdef pointer_to(Lease lease, token)

cimport cython

from devmem._core cimport capi
from devmem._core.blocks cimport Block
from devmem._core.gate cimport Gate
from devmem._core.lease cimport Grip, Lease

cdef Gate gate
cdef object _from_address, _other_threads
cdef tuple _PYOPENCL


@cython.locals(block=Block)
cpdef sub_buffer(Lease lease, token)
cdef _follow_constructor(Lease lease)
@cython.locals(lease=Lease)
cpdef store_handle(array, handle)
@cython.locals(lease=Lease, grip=Grip, name=str)
cpdef read_handle(array)
cdef _used_on(Lease lease, queue, bint again)

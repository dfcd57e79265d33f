"""CuPy pointers that tell devmem when their last user goes. One is made for every array."""

from cupy.cuda import BaseMemory
from cupy.cuda import MemoryPointer as _MemoryPointer

from cpython.object cimport PyObject_CallObject

from ..._native.allocation cimport Allocation, Keepalive, State
from ..._native.block_pool cimport Segment
from ..._native.slots cimport instance_of, set_field


class PoolMemory(BaseMemory):
    """A block of one of devmem's pools. Arrays, views and DLPack capsules all keep this alive."""

    __slots__ = ("keepalive", "loan")


cdef object MemoryPointer = _MemoryPointer, pool_memory = PoolMemory
# The fields' descriptors, which save a search of the class for each use.
cdef object PTR = PoolMemory.ptr, SIZE = PoolMemory.size, DEVICE_ID = PoolMemory.device_id
cdef object KEEPALIVE = PoolMemory.keepalive, LOAN = PoolMemory.loan


cdef inline _memory_of(Allocation allocation, Keepalive keepalive):
    cdef Segment segment
    memory = instance_of(pool_memory, ())
    if allocation.block != NULL:
        segment = <Segment>allocation.block.segment
        if segment.address == 0:
            segment.address = segment.memory.ptr
        set_field(PTR, memory, segment.address + allocation.block.offset + allocation.front)
        set_field(SIZE, memory, allocation.nbytes)
    set_field(DEVICE_ID, memory, allocation.pool.device_index)
    set_field(KEEPALIVE, memory, keepalive)
    return memory


def pointer_to(Allocation allocation not None, Keepalive keepalive):
    """A buffer's own pointer, or the one that a pool's allocator gives to the program."""
    memory = _memory_of(allocation, keepalive)
    if keepalive is not None and allocation.first_state == State.HELD:
        set_field(LOAN, memory, allocation.lend())
    return PyObject_CallObject(MemoryPointer, (memory, 0))


def lent_pointer(Keepalive keepalive not None, offset):
    """A pointer into a buffer, for the program."""
    memory = _memory_of(keepalive.allocation, keepalive)
    set_field(LOAN, memory, keepalive.allocation.lend())
    return PyObject_CallObject(MemoryPointer, (memory, offset))

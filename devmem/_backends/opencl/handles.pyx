"""The handles that arrays get, and how devmem's own arrays reach them. It runs for every array."""

import pyopencl.array

cimport cython

from ..._native.allocation cimport Allocation, Keepalive, RevocableHandle, State
from ..._native.block_pool cimport Segment
from ..._native.sites cimport FrameCursor, calling_frame, own_frames
from .observer.native cimport ObservedMemory

from .observer.native import allow_sub_buffers
from .observing import buffer_at


cdef enum:
    MAX_PARTS = 1024

cdef object CONSTRUCTOR = pyopencl.array.Array.__init__.__code__


@cython.final
@cython.no_gc_clear
cdef class ArrayMemory:
    """Stands for ``release`` on a handle that arrays share, and leads from that handle to its allocation."""

    cdef Allocation allocation
    cdef Keepalive keepalive
    cdef dict parts  # The sub-buffers of recent views, which a kernel may still have as arguments.

    def __call__(self):
        """Retain the memory for the array's views. An open buffer's memory stays with the buffer."""
        if self.allocation.first_state != State.OPEN:
            self.allocation.release()


cdef bint _is_in_constructor() except -1:
    cdef FrameCursor frame = own_frames()
    if not frame.at_end():
        return frame.code() == <void *>CONSTRUCTOR
    return getattr(calling_frame(), "f_code", None) is CONSTRUCTOR


def new_handle(Allocation allocation not None, Keepalive keepalive):
    if allocation.block == NULL:
        return None
    handle = (<ObservedMemory>(<Segment>allocation.block.segment).memory).handle(allocation)
    if allocation.first_state == State.OPEN or _is_in_constructor():
        handle.release = _array_memory(allocation, keepalive)
    elif not allocation.pool.is_observed:
        handle._devmem_keepalive = keepalive
    return handle


cdef inline ArrayMemory _array_memory(Allocation allocation, Keepalive keepalive):
    cdef ArrayMemory memory = ArrayMemory.__new__(ArrayMemory)
    memory.allocation, memory.keepalive = allocation, keepalive
    return memory


def data_of(shared, size_t offset, size_t nbytes):
    """The `data` of a buffer or of a view, from the handle that its arrays share."""
    cdef ArrayMemory memory = shared.release
    cdef Allocation allocation = memory.allocation
    source = shared
    if nbytes != allocation.nbytes:
        if memory.parts is None:
            memory.parts = {}
        source = memory.parts.pop((offset, nbytes), None)
        if source is None:
            source = shared.get_sub_region(offset, nbytes)
            allow_sub_buffers(source.int_ptr)
        memory.parts[offset, nbytes] = source
        if len(memory.parts) > MAX_PARTS:
            memory.parts.pop(next(iter(memory.parts)), None)
    handle = buffer_at(source.int_ptr)
    if not allocation.pool.is_observed:
        handle._devmem_keepalive = memory.keepalive
    return handle


@cython.final
cdef class BaseData:
    """The ``base_data`` of devmem's arrays. They reach devmem's memory through its revocable handle."""

    def __set__(self, array, handle):
        memory = getattr(handle, "release", None)
        if type(memory) is ArrayMemory:
            handle = (<ArrayMemory>memory).allocation.revocable(handle)
        array._devmem = handle

    def __get__(self, array, kind):
        if array is None:
            return self
        stored = array._devmem
        return (<RevocableHandle>stored).get() if type(stored) is RevocableHandle else stored

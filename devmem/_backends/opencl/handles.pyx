"""Sub-buffers that tell devmem when they die, and how arrays reach them. It runs for every array."""

import sys
from _thread import _count as _other_threads
from functools import partial

import pyopencl as cl
import pyopencl.array

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from ..._native.allocation cimport Allocation, Keepalive, Py_IsFinalizing, RevocableHandle, State
from ..._native.sites cimport calling_frame
from .callers cimport checks_queues, is_pyopencl, queues_in_use

from ..._core import holds
from ..._core.errors import ReleasedError


cdef enum:
    MAX_PARTS = 1024

cdef object from_address = cl._cl.Buffer.from_int_ptr
cdef object other_threads = _other_threads
cdef object CONSTRUCTOR = pyopencl.array.Array.__init__.__code__
cdef object MAP_COUNT = cl.mem_info.MAP_COUNT


@cython.final
@cython.no_gc
cdef class _View:
    """A sub-buffer costs more than the rest of an allocation, so it stays with its block."""

    cdef object buffer, address, get_info, get_segment_info
    cdef size_t start, nbytes
    cdef dict parts  # Under the sanitizer: those of the last buffer here, which a kernel may still write to.

    def __init__(self, segment, size_t start, size_t nbytes, flags):
        self.buffer = segment.get_sub_region(start, nbytes, flags)
        self.address, self.start, self.nbytes = self.buffer.int_ptr, start, nbytes
        self.get_info, self.get_segment_info = self.buffer.get_info, segment.get_info

    cdef bint is_mapped(self) except -1:
        try:
            # PoCL 3 counts a sub-buffer's mappings as its parent's, so there a neighbour's counts too.
            return self.get_info(MAP_COUNT) != 0 or self.get_segment_info(MAP_COUNT) != 0
        except cl.Error:  # The driver is broken, and its mappings with it.
            return False


@cython.final
@cython.no_gc_clear
cdef class Guard:
    """Holds a handle's memory. It is stored as the handle's ``release``, and so dies with the handle.

    Two things can outlive the handle and still use the memory: a host mapping, and a kernel call in
    another thread that has set the handle as an argument and not yet enqueued. The guard leaves a hold
    for those.
    """

    cdef readonly Allocation allocation
    cdef readonly Keepalive keepalive
    cdef _View view
    cdef size_t offset  # Within the allocation. It is 0 unless this is a part's guard.
    cdef Guard whole  # For a part, the guard of the whole allocation's handle.
    cdef dict parts  # The sub-buffers of recent parts, which a kernel may still have as arguments.
    cdef bint in_array, is_data
    cdef dict readers  # By thread: the id and the code of the last PyOpenCL frame that read the handle.

    def __call__(self):
        """``release()``. It does nothing on a buffer's handle, which the buffer still needs."""
        if self.is_data:
            return
        # An array's views share the handle, so the memory must outlast them.
        if self.in_array and self.whole is None:
            self.allocation.release()
        elif not self.in_array:
            self.let_go()

    def part(self, size_t offset, size_t nbytes):
        """The `data` of a view."""
        return self._part(offset, nbytes, 0, True)

    def get_sub_region(self, origin, size, flags=0):
        """OpenCL allows no sub-buffer of a sub-buffer, so this makes one of the same segment."""
        if not (origin >= 0 and size > 0 and origin + size <= self.view.nbytes):
            raise ValueError(
                f"{size} bytes from byte {origin} do not lie in a buffer of {self.view.nbytes} bytes."
            )
        return self._part(self.offset + origin, size, flags, False)

    cdef _part(self, size_t offset, size_t nbytes, flags, bint is_data):
        cdef Allocation allocation = self.allocation
        cdef Keepalive keepalive = self.keepalive
        cdef Guard whole = self if self.whole is None else self.whole
        if keepalive is None:
            raise ReleasedError("this buffer was released.")
        if whole.parts is None:
            whole.parts = {}
        cdef _View view = whole.parts.pop((offset, nbytes, flags), None)
        if view is None:
            view = _View(allocation.segment.memory, allocation.offset + offset, nbytes, flags)
        whole.parts[offset, nbytes, flags] = view
        if len(whole.parts) > MAX_PARTS:
            whole.parts.pop(next(iter(whole.parts)), None)
        cdef Guard guard = _guard(allocation, keepalive, view, is_data)
        guard.whole, guard.offset = whole, offset
        return _handle(guard)

    def __dealloc__(self):
        if self.keepalive is not None and not Py_IsFinalizing():
            self.let_go()

    cdef int let_go(self) except -1:
        cdef Keepalive keepalive = self.keepalive
        self.keepalive, self.whole = None, None
        if self.allocation.guards is not None and self.parts:
            self.view.parts = self.parts
        if keepalive is not None and not self.allocation.pool.process.forked:
            if self.readers:
                self.readers.pop(<unsigned long>PyThread_get_thread_ident(), None)
            if self.allocation.exposed and not _is_unused(self.view, self.readers):
                holds.add(holds.UntilUnused(keepalive, partial(_is_unused, self.view, self.readers)))
        return 0


cpdef bint _is_unused(_View view, dict readers) except -1:
    if readers:
        frames = sys._current_frames()
        for thread in list(readers):  # A copy, as another thread may change `readers` during this loop.
            frame_id, code = readers.get(thread, (None, None))
            frame = frames.get(thread)
            while frame is not None:
                if id(frame) == frame_id and frame.f_code is code:
                    return False
                frame = frame.f_back
    return not view.is_mapped()


cdef inline Guard _guard(Allocation allocation, Keepalive keepalive, _View view, bint is_data):
    cdef Guard guard = Guard.__new__(Guard)
    guard.allocation, guard.keepalive, guard.view, guard.is_data = allocation, keepalive, view, is_data
    return guard


cdef inline object _handle(Guard guard):
    handle = from_address(guard.view.address)
    handle.__dict__ = {"release": guard, "get_sub_region": guard.get_sub_region}
    return handle


def sub_buffer(Allocation allocation not None, Keepalive keepalive):
    """A Python object of its own for each allocation, whose death says that the last holder has gone."""
    if allocation.block == NULL:
        return None
    cdef _View view = None if allocation.block.view == NULL else <_View>allocation.block.view
    cdef size_t start = allocation.block.offset + allocation.front
    if view is None or view.nbytes != allocation.nbytes or view.start != start:
        allocation.view = view = _View(allocation.segment.memory, start, allocation.nbytes, 0)
    cdef Guard guard = _guard(allocation, keepalive, view, allocation.first_state == State.OPEN)
    handle = _handle(guard)
    if allocation.first_state == State.HELD:
        # An allocator is not told the queue of the array that calls it, such as a scan's scratch array.
        frame = calling_frame()
        guard.in_array = is_pyopencl(frame)
        if guard.in_array:
            for queue in queues_in_use(frame):
                _used_on(allocation, queue, False)
    return handle


def handle_at(list allocations, address):
    """Another handle of the allocation whose sub-buffer has this address. None if there is no such one."""
    cdef Allocation allocation
    for allocation in allocations:
        if allocation.block != NULL and allocation.block.view != NULL and allocation._keepalive != NULL:
            view = <_View>allocation.block.view
            if view.address == address:
                return _handle(_guard(allocation, allocation.keepalive(), view, False))
    return None


cpdef Guard guard_of(handle):
    guard = getattr(handle, "release", None)
    return guard if type(guard) is Guard else None


@cython.final
cdef class BaseData:
    """The ``base_data`` of devmem's arrays. They reach devmem's memory through its revocable handle."""

    def __set__(self, array, handle):
        cdef Guard guard = guard_of(handle)
        if guard is None:
            array._devmem = handle
            return
        guard.in_array = True
        array._devmem = guard.allocation.revocable(handle) if guard.whole is None else handle
        _used_on(guard.allocation, array.queue, False)

    def __get__(self, array, kind):
        if array is None:
            return self
        stored = array._devmem
        if type(stored) is not RevocableHandle:
            return stored
        cdef Allocation allocation = (<RevocableHandle>stored).allocation
        handle = (<RevocableHandle>stored).get()
        frame = calling_frame()
        if handle is None or (frame is not None and frame.f_code is CONSTRUCTOR):
            return handle
        own = array.queue  # The program may have assigned another since the array was made.
        _used_on(allocation, own, False)
        if is_pyopencl(frame):
            if allocation.first_state == State.OPEN and other_threads():
                _note_reader(guard_of(handle), frame)
            if own is None or not checks_queues(frame):
                for queue in queues_in_use(frame):
                    if queue is not own:
                        _used_on(allocation, queue, True)
        return handle


cdef int _note_reader(Guard guard, frame) except -1:
    cdef dict fresh = {}  # Made first, so that no other thread can run between the test and the assignment.
    if guard.readers is None:
        guard.readers = fresh
    guard.readers[<unsigned long>PyThread_get_thread_ident()] = (id(frame), frame.f_code)
    return 0


cdef inline int _used_on(Allocation allocation, queue, bint again) except -1:
    """An array's own queue waits only the first time, or two queues could never overlap."""
    if queue is not None and allocation.free_list is not None:
        if allocation.free_list.queue_id != <size_t><void *>queue:
            allocation.pool.use_queue(allocation, queue, again)
    return 0

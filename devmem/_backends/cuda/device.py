"""Segments, handles and streams on one CUDA device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import cupy
from cupy.cuda import MemoryPointer, get_current_stream, runtime

from ..._core.backend import Device
from ..._core.errors import CaptureError, OutOfMemoryError
from .. import pytorch
from . import allocators, cupy_pools, graphs, stream_hooks
from .current_stream import may_be_capturing
from .driver import BesideCaptures, on_device, switch_to
from .events import AllWork, synchronize_device
from .graphs import PER_THREAD
from .listing import describe, meter
from .pointer import lent_pointer, pointer_to
from .stream import Stream, is_stream, known_streams, stream_at, stream_for

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    import numpy as np

    from ..._core.backend import LibraryPool
    from ..._core.ordering.current_queues import CurrentQueues
    from ..._core.ordering.queues import Fence, Queue
    from ..._native.allocation import Allocation, Allocator, RevocableHandle

T = TypeVar("T")

OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_DLPACK_CUDA = 2
_PAGE = 2 << 20  # The driver gives whole pages to an allocation of more than half of one.


class AllocatorOutOfMemoryError(OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
    """Out of memory in `Pool.allocator`: devmem's error and CuPy's at once."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)


def _unless_full(make: Callable[[], T]) -> T | None:
    try:
        with BesideCaptures():
            return make()
    except runtime.CUDARuntimeError as error:
        if error.status == OUT_OF_MEMORY:
            return None
        raise


class CudaDevice(Device):
    backend = "cuda"
    alignment = 512  # What CuPy's own pool gives, and so what its kernels may assume.
    address_space = "cuda"  # Any device can copy from any other.
    max_pattern = 1
    page_size = _PAGE
    allocator_error = AllocatorOutOfMemoryError
    all_work = AllWork(None, in_order=False)
    current_queues: CurrentQueues

    def __init__(self, index: int) -> None:
        super().__init__(describe(index), cupy.cuda.Device(index), meter(index))
        self.index = index
        self.queues = known_streams[index]
        self.current_queues = stream_hooks.current_queues[index]
        self.current_index = runtime.getDevice
        self.current_queue = get_current_stream
        self.capture_probe = may_be_capturing
        self._service: Stream | None = None
        stream_hooks.start()
        allocators.share_the_cache()

    def queue(self, handle: Any = None) -> Queue:
        stream = get_current_stream(self.index) if handle is None else handle
        if not is_stream(stream):
            raise ValueError(f"memory on {self.info.id} needs a cupy.cuda.Stream, not {stream!r}.")
        return stream_for(stream, self.index)

    def capturing_queue(self) -> Queue | None:
        if graphs.captures:
            graphs.ongoing()  # Until it forgets those that have ended, each probe says maybe.
        address = graphs.capturing_stream(self.index)
        return None if address is None else stream_at(address, self.index)

    def keep_for_graphs(self, allocation: Allocation) -> None:
        for capture in graphs.ongoing():
            capture.hold.keep([allocation])
        if (queue := self.capturing_queue()) is not None:
            queue.keep_for_graph([allocation])

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.index

    def dlpack_queue(self, stream: int | None) -> Queue | None:
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ValueError(f"a DLPack stream is None, -1 or a stream's address, not {stream!r}.")
        if stream is None or 0 <= stream <= PER_THREAD:
            return self.queue(cupy.cuda.Stream.ptds if stream == PER_THREAD else cupy.cuda.Stream.null)
        return None if stream == -1 else stream_at(stream, self.index)

    def owns(self, handle: Any) -> bool:
        return is_stream(handle) and handle.device_id in (self.index, -1)

    def service_queue(self) -> Queue:
        if self._service is None:
            with on_device(self.index):
                stream = cupy.cuda.Stream(non_blocking=True)
            self._service = self._service or Stream(stream, stream.ptr, self.index, owned=True)
        return self._service

    def span(self, memory: Any, offset: int, nbytes: int) -> Any:
        return MemoryPointer(memory, offset)

    def finish_unless_stuck(self, fences: list[Fence]) -> bool:
        try:
            for fence in fences:
                fence.event().synchronize()
        except CaptureError:
            return False
        return True

    def allocate(self, nbytes: int) -> Any:
        allocators.share_the_cache()
        with on_device(self.index):
            return _unless_full(lambda: cupy.cuda.Memory(nbytes))

    def allocate_pinned(self, nbytes: int) -> PinnedSegment | None:
        return _unless_full(lambda: PinnedSegment(self.index, nbytes))

    def free(self, memory: Any, fences: list[Fence]) -> None:
        if graphs.in_progress(self.index):
            raise graphs.refusal("free memory")
        for fence in fences:  # cudaFree "may" wait for the device, which is no promise.
            fence.event().synchronize()
        with on_device(self.index), BesideCaptures():
            # Freed here and not by its destructor, which could only print an error.
            pointer, memory.ptr = memory.ptr, 0
            try:
                runtime.free(pointer)
            except runtime.CUDARuntimeError:
                memory.ptr = pointer
                raise

    wrap = staticmethod(pointer_to)

    def data(self, handle: Any, offset: int, nbytes: int) -> Any:
        return lent_pointer(handle.mem.keepalive, offset)

    def array(
        self,
        memory: RevocableHandle,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: Allocator,
    ) -> Any:
        return cupy.ndarray(shape, dtype, self.data(memory.get(), offset, 0))

    def origin(self, queue: Queue) -> Any:
        return "cuda"

    def activate(self) -> AbstractContextManager[object]:
        return switch_to(self.index)

    def synchronize(self) -> None:
        synchronize_device(self.index)

    def trim_library(self, *, thorough: bool = False) -> int:
        return cupy_pools.trim_library(self.index, thorough=thorough)

    def library_pools(self) -> list[LibraryPool]:
        return cupy_pools.library_pools() + pytorch.pools()

    def in_pages(self, nbytes: int) -> int:
        return nbytes + -nbytes % _PAGE if nbytes > _PAGE // 2 else nbytes

    def close(self) -> None:
        self.current_queues.trim()
        self.handle = None


class PinnedSegment:
    """CuPy's own pinned pool would round each size up to a power of two."""

    def __init__(self, index: int, nbytes: int) -> None:
        self._index = index
        with on_device(index):
            self._memory = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        self.address = self._memory.ptr

    def free(self) -> None:
        if graphs.in_progress(self._index):
            raise graphs.refusal("free pinned memory")
        # Freed here and not by its destructor, which could only print an error.
        with on_device(self._index), BesideCaptures():
            self._memory.ptr = 0
            try:
                runtime.freeHost(self.address)
            except runtime.CUDARuntimeError:
                self._memory.ptr = self.address
                raise

"""Segments, handles and CuPy's own caches on one CUDA device."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda import MemoryPointer, runtime

from ..._core.backend import Device, DeviceInfo
from ..._core.errors import OutOfMemoryError
from ..meters import nvidia_meter
from .lane import LEGACY, PER_THREAD, Stream, is_stream, on_device, thread_key
from .pointer import LeasedMemory, pointer_to

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from numpy.typing import NDArray

    from ..._core.arena import Allocator
    from ..._core.backend import Fence, Lane, Meter
    from ..._core.lease import Grip, Lease

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_DLPACK_CUDA = 2


class AllocatorOutOfMemoryError(OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
    """Out of memory in `Pool.allocator`: devmem's error and CuPy's at once."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)


@functools.cache
def _properties(index: int) -> dict[str, Any]:
    return runtime.getDeviceProperties(index)  # Unlike memGetInfo, this makes no context on the device.


def describe(index: int) -> DeviceInfo:
    total = _properties(index)["totalGlobalMem"]
    return DeviceInfo(f"cuda:{index}", _properties(index)["name"].decode(), total, total)


def meter(index: int) -> Meter:
    found = nvidia_meter(*[_properties(index)[name] for name in ("pciDomainID", "pciBusID", "pciDeviceID")])
    found.caches["cuda"] = functools.partial(library_cache, index)
    return found


def library_cache(index: int) -> int:
    with on_device(index):
        return cupy.get_default_memory_pool().free_bytes()


def trim_library(index: int) -> int:
    pool = cupy.get_default_memory_pool()
    with on_device(index):
        before = pool.total_bytes()
        if "cupy.cuda.cufft" in sys.modules:  # If not, there is no plan, and asking would load cuFFT.
            cupy.fft.config.get_plan_cache().clear()
        pool.free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        return max(before - pool.total_bytes(), 0)


class CudaDevice(Device):
    backend = "cuda"
    alignment = 512  # What CuPy's own pool gives, and so what its kernels may assume.
    max_pattern = 1
    allocator_error = AllocatorOutOfMemoryError

    def __init__(self, index: int) -> None:
        super().__init__(describe(index), cupy.cuda.Device(index), meter(index))
        self.index = index
        self.current_index = runtime.getDevice
        self.current_queue = cupy.cuda.get_current_stream

    def lane(self, queue: Any = None) -> Lane:
        if queue is None:
            queue = cupy.cuda.get_current_stream(self.index)
        elif not is_stream(queue):
            raise ValueError(f"memory on {self.info.id} needs a cupy.cuda.Stream, not {queue!r}.")
        # A wrapper of someone else's stream does not know its device, or does not own it.
        owned = isinstance(queue, cupy.cuda.Stream) and queue.device_id >= 0
        return self._lane(queue, queue.ptr, queue.device_id if queue.device_id >= 0 else self.index, owned)

    def _lane(self, stream: Any, pointer: int, index: int, owned: bool) -> Lane:
        pointer = pointer or LEGACY
        owned = owned or pointer == LEGACY
        key = (index, pointer, thread_key() if pointer == PER_THREAD else owned)
        lane = self.lanes.get(key) or self.lanes.get((index, pointer, True))
        return lane or self.lanes.setdefault(key, Stream(stream, pointer, index, owned=owned))

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.index

    def dlpack_lane(self, stream: int | None) -> Lane | None:
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ValueError(f"a DLPack stream is None, -1 or a stream's address, not {stream!r}.")
        if stream is None or 0 <= stream <= PER_THREAD:
            return self.lane(cupy.cuda.Stream.ptds if stream == PER_THREAD else cupy.cuda.Stream.null)
        if stream == -1:
            return None
        current = self.lane()
        return current if current.queue.ptr == stream else self._lane(None, stream, self.index, False)

    def owns(self, queue: Any) -> bool:
        return is_stream(queue) and queue.device_id in (self.index, -1)

    def reaches(self, other: Device) -> bool:
        return isinstance(other, CudaDevice)

    def allocate(self, nbytes: int) -> Any:
        try:
            with on_device(self.index):
                return cupy.cuda.Memory(nbytes)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                return None
            raise

    def free(self, memory: Any, fences: list[Fence]) -> None:
        for fence in fences:  # cudaFree "may" wait for the device, which is no promise.
            fence.event().synchronize()
        with on_device(self.index):
            # Freed here and not by its destructor, which could only print an error.
            pointer, memory.ptr = memory.ptr, 0
            try:
                runtime.free(pointer)
            except runtime.CUDARuntimeError:
                memory.ptr = pointer
                raise

    wrap = staticmethod(pointer_to)

    def array(self, grip: Grip, shape: tuple[int, ...], dtype: np.dtype[Any], allocator: Allocator) -> Any:
        handle = grip.handle
        if handle is None:
            raise grip.lease.released()
        return cupy.ndarray(shape, dtype, MemoryPointer(handle.mem, 0))

    def lease_of(self, value: object) -> Lease | None:
        pointer = value.data if isinstance(value, cupy.ndarray) else value
        memory = pointer.mem if isinstance(pointer, MemoryPointer) else None
        return memory.held[0] if isinstance(memory, LeasedMemory) else None

    def origin(self, lane: Lane) -> Any:
        return "cuda"

    def activate(self) -> AbstractContextManager[object]:
        return cupy.cuda.Device(self.index)

    def synchronize(self) -> None:
        with on_device(self.index):
            runtime.deviceSynchronize()

    def trim_library(self) -> int:
        return trim_library(self.index)

    def close(self) -> None:
        self.handle = None

    def staging(self, nbytes: int) -> NDArray[np.uint8]:
        # Not from CuPy's pinned pool, which rounds up to a power of two and would keep it afterwards.
        with on_device(self.index):
            memory: Any = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

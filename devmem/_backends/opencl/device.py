"""Segments and handles in one OpenCL context."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
import pyopencl.tools

from ..._core.backend import Device
from ..._core.errors import OutOfMemoryError, ReleasedError
from .array import Array, lease_of
from .handles import sub_buffer
from .lane import Queue
from .listing import describe, meter

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from ..._core.arena import Allocator
    from ..._core.backend import Fence, Lane
    from ..._core.lease import Grip, Lease

_Buffer = cl._cl.Buffer  # The real class, whatever install() has put in `cl.Buffer`.
_FULL = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class AllocatorOutOfMemoryError(OutOfMemoryError, cl.MemoryError):
    """Out of memory in `Pool.allocator`: devmem's error and PyOpenCL's at once."""

    routine = "create_buffer"
    code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    __str__ = Exception.__str__


class OpenCLDevice(Device):
    backend = "opencl"
    max_pattern = 128
    allocator_error = AllocatorOutOfMemoryError

    def __init__(self, context: cl.Context, queue: cl.CommandQueue, *, adopted: bool) -> None:
        super().__init__(describe(queue.device), context, meter(queue.device))
        self.alignment = max(128, *[device.mem_base_addr_align // 8 for device in context.devices])
        self.adopted = adopted
        self.native_key = self._address = context.int_ptr
        self._device = queue.device
        # Segments are committed on a queue of their own, so that growing never waits for users' work.
        self._service: cl.CommandQueue | None = cl.CommandQueue(context, queue.device)
        self._default: Lane | None = self.lane(queue)

    def _closed(self) -> ReleasedError:
        return ReleasedError(f"this context on {self.info.id} is closed. devmem.context() makes a new one.")

    def lane(self, queue: Any = None) -> Lane:
        if queue is None:
            lane = self._default
            if lane is None:
                raise self._closed()
            return lane
        if not isinstance(queue, cl.CommandQueue):
            raise ValueError(f"memory on {self.info.id} needs a pyopencl.CommandQueue, not {queue!r}.")
        lane = self.lanes.get(queue.int_ptr)
        if lane is None:
            if queue.context.int_ptr != self._address:
                raise ValueError(f"{queue!r} belongs to another OpenCL context than this memory.")
            lane = self.lanes.setdefault(queue.int_ptr, Queue(queue))
            self.has_other_lanes |= len(self.lanes) > 1
        return lane

    def owns(self, queue: Any) -> bool:
        is_queue = isinstance(queue, cl.CommandQueue)
        return is_queue and queue.context.int_ptr == self._address and queue.device == self._device

    def reaches(self, other: Device) -> bool:
        return isinstance(other, OpenCLDevice) and other._address == self._address

    def allocate(self, nbytes: int) -> Any:
        context, service = self.handle, self._service
        if context is None or service is None:
            raise self._closed()
        try:
            memory = _Buffer(context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate at first use, where a failure can be a crash.
            cl.enqueue_copy(service, memory, np.zeros(1, np.uint8))
        except cl.Error as error:
            if error.code in _FULL:
                return None
            raise
        return memory

    def free(self, memory: Any, fences: list[Fence]) -> None:
        memory.release()  # The driver keeps it for as long as queued work uses it.

    wrap = staticmethod(sub_buffer)

    def array(self, grip: Grip, shape: tuple[int, ...], dtype: np.dtype[Any], allocator: Allocator) -> Any:
        return Array.over(grip, shape, dtype, allocator)

    def lease_of(self, value: object) -> Lease | None:
        return lease_of(value)

    def origin(self, lane: Lane) -> Any:
        return lane.queue

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronize(self) -> None:
        for lane in self.known_lanes():
            lane.record().synchronize()

    def trim_library(self) -> int:
        return 0

    def close(self) -> Callable[[], str | None] | None:
        probe = None if self.adopted or self.handle is None else cl.Context.from_int_ptr(self._address)
        self.handle = self._service = self._default = None
        pyopencl.tools.clear_first_arg_caches()  # type: ignore[no-untyped-call]
        return None if probe is None else partial(_still_pinned, probe, self.info.id)


def _still_pinned(probe: cl.Context, device_id: str) -> str | None:
    if probe.reference_count > 1:
        gc.collect()  # Kernels cached on the context object form a cycle with it.
    if probe.reference_count == 1:
        return None
    return (
        f"the context on {device_id} lives on: the program still holds a kernel, queue, event or array of it"
    )

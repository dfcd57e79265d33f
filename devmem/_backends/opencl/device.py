"""Segments and handles in one OpenCL context."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyopencl as cl
import pyopencl.tools

from ..._core import ordering
from ..._core.backend import Device, TooLargeError
from ..._core.errors import OutOfMemoryError, ReleasedError
from .. import pytorch
from . import program_queues
from .array import Array
from .handles import guard_of, sub_buffer
from .listing import describe, meter
from .pinned import MappedSegment
from .program_queues import ProgramQueues
from .queue import OpenCLQueue
from .unhooked import new_buffer, new_queue
from .waiting import finish_unless_stuck

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from ..._core.queues import Fence, Queue
    from ..._native.allocation import RevocableHandle
    from ..._native.allocator import Allocator

T = TypeVar("T")

FULL = (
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
    address_space: int  # The address of the context.
    max_pattern = 128
    allocator_error = AllocatorOutOfMemoryError

    def __init__(self, context: cl.Context, queue: cl.CommandQueue, *, adopted: bool) -> None:
        super().__init__(describe(queue.device), context, meter(queue.device))
        self.alignment = max(128, *[device.mem_base_addr_align // 8 for device in context.devices])
        self.adopted = adopted
        self.is_cpu = bool(queue.device.type & cl.device_type.CPU)
        self.max_pinned_bytes = self.info.max_alloc_bytes
        self.native_key = self.address_space = context.int_ptr
        self._device = queue.device
        # Segments are committed on a queue of their own, so that growing never waits for users' work.
        self._service: OpenCLQueue | None = OpenCLQueue(new_queue(context, queue.device))
        default = program_queues.wrapper_of(queue)
        default.is_default = True
        self._default: OpenCLQueue | None = default
        self.queues[queue.int_ptr] = default

    def _closed(self) -> ReleasedError:
        return ReleasedError(f"this context on {self.info.id} is closed. devmem.context() makes a new one.")

    def queue(self, handle: Any = None) -> Queue:
        if handle is None:
            default = self._default
            if default is None:
                raise self._closed()
            return default
        if not isinstance(handle, cl.CommandQueue):
            if isinstance(handle, ProgramQueues):
                return handle  # type: ignore[return-value]  # Only allocators get it, and they only order work.
            raise ValueError(f"memory on {self.info.id} needs a pyopencl.CommandQueue, not {handle!r}.")
        known = self.queues.get(handle.int_ptr)
        if known is None and handle.context.int_ptr != self.address_space:
            raise ValueError(f"{handle!r} belongs to another OpenCL context than this memory.")
        return known or self.queues.setdefault(handle.int_ptr, program_queues.wrapper_of(handle))

    def owns(self, handle: Any) -> bool:
        if not isinstance(handle, cl.CommandQueue):
            return isinstance(handle, ProgramQueues) and handle.context_address == self.address_space
        return handle.context.int_ptr == self.address_space and handle.device == self._device

    def service_queue(self) -> OpenCLQueue:
        service = self._service
        if service is None:
            raise self._closed()
        return service

    def span(self, memory: Any, offset: int, nbytes: int) -> Any:
        return memory.get_sub_region(offset, nbytes)

    finish_unless_stuck = staticmethod(finish_unless_stuck)

    def allocate(self, nbytes: int) -> Any:
        return self._unless_full(_committed_buffer, nbytes)

    def allocate_pinned(self, nbytes: int) -> MappedSegment | None:
        return self._unless_full(MappedSegment, nbytes)

    def _unless_full(self, make: Callable[[cl.CommandQueue, int], T], nbytes: int) -> T | None:
        try:
            return make(self.service_queue().handle, nbytes)
        except cl.Error as error:
            if error.code in FULL:
                return None
            if error.code == cl.status_code.INVALID_BUFFER_SIZE:
                raise TooLargeError from error
            raise

    def free(self, memory: Any, fences: list[Fence]) -> None:
        memory.release()  # The driver keeps it for as long as queued work uses it.

    wrap = staticmethod(sub_buffer)

    def part(self, handle: Any, offset: int, nbytes: int) -> Any:
        if nbytes and offset % self.alignment:
            raise ValueError(
                f"this view starts at byte {offset}, and on {self.info.id} `data` needs a start that is a "
                f"multiple of {self.alignment} bytes. Use .array, or give the kernel the base and an offset."
            )
        guard = guard_of(handle)
        return guard.part(offset, nbytes) if guard and nbytes else None

    def array(
        self,
        memory: RevocableHandle,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: Allocator,
    ) -> Any:
        return Array.over(
            memory, offset, ordering.own_queue(memory.allocation).handle, shape, dtype, allocator
        )

    def origin(self, queue: Queue) -> Any:
        return queue.handle

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronize(self) -> None:
        for queue in self.known_queues():
            queue.record().synchronize()

    def trim_library(self) -> int:
        return 0 if self.is_cpu else pytorch.empty_cache()  # This may be the card that PyTorch is on.

    def close(self) -> Callable[[], str | None] | None:
        probe = None if self.adopted or self.handle is None else cl.Context.from_int_ptr(self.address_space)
        if (default := self._default) is not None:
            default.is_default = False
        self.handle = self._service = self._default = None
        pyopencl.tools.clear_first_arg_caches()  # type: ignore[no-untyped-call]
        return None if probe is None else partial(_still_pinned, probe, self.info.id)


def _committed_buffer(queue: cl.CommandQueue, nbytes: int) -> cl.Buffer:
    memory = new_buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    # Drivers allocate at first use, where a failure can be a crash.
    cl.enqueue_copy(queue, memory, np.zeros(1, np.uint8))
    return memory


def _still_pinned(probe: cl.Context, device_id: str) -> str | None:
    program_queues.drop_abandoned(probe)
    if probe.reference_count > 1:
        gc.collect()  # Kernels cached on the context object form a cycle with it.
    if probe.reference_count == 1:
        return None
    return (
        f"the context on {device_id} lives on: the program still holds a kernel, queue, event or array of it"
    )

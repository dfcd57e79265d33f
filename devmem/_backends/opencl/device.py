"""Buffers and handles in one OpenCL context."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyopencl as cl
import pyopencl.tools

from ..._core.backend import Device, TooLargeError
from ..._core.errors import ReleasedError
from ..._core.ordering import queue_uses
from ..._core.ordering.queues import Fence, all_done
from .. import pytorch
from .adoption import own_object_for
from .array import Array
from .handles import data_of, new_handle
from .listing import describe, meter
from .observer import native
from .observer.native import as_devmem
from .observing import AllocatorOutOfMemoryError, buffer_at
from .queue import OpenCLQueue, SeenCommand

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from numpy.typing import NDArray

    from ..._core.ordering.queues import Queue
    from ..._native.allocation import Allocation, Allocator, RevocableHandle

T = TypeVar("T")

FULL = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)

# Seconds that the sanitizer waits for work: while a user event is open, and otherwise.
_BRIEFLY, _AT_MOST = 0.02, 60.0


class OpenCLDevice(Device):
    backend = "opencl"
    address_space: int  # The address of the context.
    max_pattern = 128
    keeps_buffers_whole = True
    allocator_error = AllocatorOutOfMemoryError

    def __init__(self, context: cl.Context, queue: cl.CommandQueue, *, adopted: bool) -> None:
        super().__init__(describe(queue.device), context, meter(queue.device))
        self.alignment = max(128, *[device.mem_base_addr_align // 8 for device in context.devices])
        self.adopted = adopted
        self.is_cpu = bool(queue.device.type & cl.device_type.CPU)
        self.max_pinned_bytes = self.info.max_alloc_bytes
        self.native_key = self.address_space = context.int_ptr
        self.is_observed = self.may_reuse = native.sees_pyopencl()
        self._device = queue.device
        self._shared_device = queue.device.int_ptr if len(context.devices) > 1 else 0
        # Buffers are committed on a queue of their own, so that growing never waits for users' work.
        self._service: OpenCLQueue | None = OpenCLQueue(
            own_object_for(cl.CommandQueue(context, queue.device))
        )
        default = OpenCLQueue(queue)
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
            raise ValueError(f"memory on {self.info.id} needs a pyopencl.CommandQueue, not {handle!r}.")
        known = self.queues.get(handle.int_ptr)
        if known is None and handle.context.int_ptr != self.address_space:
            raise ValueError(f"{handle!r} belongs to another OpenCL context than this memory.")
        return known or self.queues.setdefault(handle.int_ptr, OpenCLQueue(handle))

    def owns(self, handle: Any) -> bool:
        if not isinstance(handle, cl.CommandQueue):
            return False
        return handle.context.int_ptr == self.address_space and handle.device == self._device

    def name_default_queue(self, given: Any) -> None:
        default = self._default
        if (
            default is not None
            and default.handle is default.native
            and isinstance(given, cl.CommandQueue)
            and default.handle == given
        ):
            default.handle = given

    def bypass_queue(self) -> Queue | None:
        # A new one each time, as an earlier one may be held up too. The observer orders the work on it.
        if not self.may_be_waiting_for_the_program():
            return None
        return OpenCLQueue(own_object_for(cl.CommandQueue(self.service_queue().handle.context, self._device)))

    def known_queues(self) -> list[Queue]:
        known = super().known_queues()
        addresses = {each.address for each in known}
        others = native.queues_with_work(self.address_space, cl.CommandQueue.from_int_ptr)
        return known + [OpenCLQueue(each) for each in others if each.int_ptr not in addresses]

    def service_queue(self) -> OpenCLQueue:
        service = self._service
        if service is None:
            raise self._closed()
        return service

    def download_idle(self, host: NDArray[np.uint8], allocation: Allocation) -> None:
        # The observer would order a usual copy after other threads' work, which may wait for a user event.
        segment = allocation.segment
        assert segment is not None
        if not segment.memory.read_unordered(self.service_queue().address, host, allocation.offset):
            super().download_idle(host, allocation)  # After a driver's error, this raises it.

    def span(self, memory: Any, offset: int, nbytes: int) -> Any:
        return native.as_devmem(memory.whole.get_sub_region, offset, nbytes)

    def work_on(self, memory: Any) -> list[Fence]:
        return [Fence(None, each) for each in memory.unfinished_work(SeenCommand)]

    def may_be_waiting_for_the_program(self) -> bool:
        # Work behind a user event starts only once the program sets it. No driver says which work that is.
        return native.has_open_user_event(self.address_space)

    def finish_unless_stuck(self, fences: list[Fence]) -> bool:
        return all_done(fences, _BRIEFLY if self.may_be_waiting_for_the_program() else _AT_MOST)

    def allocate(self, nbytes: int) -> Any:
        return self._unless_full(self._committed, nbytes)

    def _committed(self, queue: cl.CommandQueue, nbytes: int) -> native.ObservedMemory:
        context = queue.context
        whole = native.as_devmem(cl.Buffer, context, cl.mem_flags.READ_WRITE, nbytes)
        # Drivers allocate at first use, where a failure can be a crash.
        cl.enqueue_copy(queue, whole, np.zeros(1, np.uint8))
        return native.ObservedMemory(whole, buffer_at, context, self._shared_device)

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
        memory.release()

    wrap = staticmethod(new_handle)

    def data(self, handle: Any, offset: int, nbytes: int) -> Any:
        if nbytes and offset % self.alignment:
            raise ValueError(
                f"this view starts at byte {offset}, and on {self.info.id} `data` needs a start that is a "
                f"multiple of {self.alignment} bytes. Use .array, or give the kernel the base and an offset."
            )
        return data_of(handle, offset, nbytes) if nbytes else None

    def array(
        self,
        memory: RevocableHandle,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: Allocator,
    ) -> Any:
        queue = queue_uses.own_queue(memory.allocation).handle
        return Array.over(memory, offset, self.handle, queue, shape, dtype, allocator)

    def origin(self, queue: Queue) -> Any:
        return queue.handle

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronize(self) -> None:
        for queue in self.known_queues():
            queue.record().synchronize()

    def trim_library(self, *, thorough: bool = False) -> int:
        return 0 if self.is_cpu else pytorch.empty_cache()  # This may be the card that PyTorch is on.

    def close(self) -> Callable[[], str | None] | None:
        probe = None if self.adopted or self.handle is None else cl.Context.from_int_ptr(self.address_space)
        if (default := self._default) is not None:
            default.is_default = False
        self.handle = self._service = self._default = None
        pyopencl.tools.clear_first_arg_caches()  # type: ignore[no-untyped-call]
        return None if probe is None else partial(_still_held, probe, self.info.id)


def _still_held(probe: cl.Context, device_id: str) -> str | None:
    if probe.reference_count > 1:
        gc.collect()  # Kernels cached on the context object form a cycle with it.
    if probe.reference_count == 1:
        return None
    return (
        f"the context on {device_id} lives on: the program still holds a kernel, queue, event or array of it"
    )


class MappedSegment:
    """Pinned memory as OpenCL offers it: a buffer that the driver puts in host memory, kept mapped.

    `queue` must be one of devmem's own, or mapping would wait for the program's work.
    """

    def __init__(self, queue: cl.CommandQueue, nbytes: int) -> None:
        self.whole = as_devmem(
            cl.Buffer, queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes
        )
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        host: Any = cl.enqueue_map_buffer(queue, self.whole, access, 0, (nbytes,), np.dtype(np.uint8))[0]
        self.address: int = host.ctypes.data
        self._mapping = host.base

    def free(self) -> None:
        if self._mapping is not None:
            self._mapping.release().wait()
            self._mapping = None
        self.whole.release()

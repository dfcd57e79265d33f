"""Transfers and ordering on one OpenCL queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from ..._core.backend import Lane

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Marker:
    def __init__(self, event: cl.Event) -> None:
        self.event = event

    @property
    def done(self) -> bool:
        # A negative status is a command that failed, and so will touch no more memory.
        return self.event.command_execution_status <= cl.command_execution_status.COMPLETE

    def synchronize(self) -> None:
        if not self.done:
            self.event.wait()


class Queue(Lane):
    def __init__(self, queue: cl.CommandQueue) -> None:
        unordered = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        super().__init__(queue, in_order=not unordered)
        # Leaving `with queue:` retires the user's Python object, but blocks may still wait on the queue.
        self.native = cl.CommandQueue.from_int_ptr(queue.int_ptr)

    def record(self) -> Marker:
        marker = Marker(cl.enqueue_marker(self.native))
        self.native.flush()  # Or the driver may never start the marker that another queue waits for.
        return marker

    def wait(self, event: Marker) -> None:
        cl.enqueue_barrier(self.native, wait_for=[event.event])

    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        # Not a blocking copy, for which PoCL waits for all the other work on an out-of-order queue.
        cl.enqueue_copy(self.native, handle, host, dst_offset=offset, is_blocking=False).wait()

    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        cl.enqueue_copy(self.native, host, handle, src_offset=offset, is_blocking=False).wait()

    def fill(self, handle: Any, pattern: bytes, nbytes: int) -> None:
        self._then(cl.enqueue_fill_buffer(self.native, handle, np.frombuffer(pattern, np.uint8), 0, nbytes))

    def copy(self, target: Any, offset: int, source: Any, nbytes: int) -> None:
        self._then(cl.enqueue_copy(self.native, target, source, byte_count=nbytes, dst_offset=offset))

    def _then(self, event: cl.Event) -> None:
        if not self.in_order:
            cl.enqueue_barrier(self.native, wait_for=[event])

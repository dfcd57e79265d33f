"""Transfers and ordering on one OpenCL queue."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from ..._core.ordering.queues import Queue
from .adoption import is_devmems, own_object_for
from .observer.native import as_devmem, has_open_user_event, own_references_to, sees_pyopencl

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Marker:
    """Completes when all its events have."""

    def __init__(self, *events: cl.Event) -> None:
        self.events = events

    @property
    def done(self) -> bool:
        return all(map(_is_over, self.events))

    def synchronize(self) -> None:
        for event in self.events:
            if not _is_over(event):
                event.wait()


def _is_over(event: cl.Event) -> bool:
    # A negative status is a command that failed, and so will touch no more memory.
    return event.command_execution_status <= cl.command_execution_status.COMPLETE


class SeenCommand(Marker):
    """A command that the observer has seen. It keeps its queue, whose last release could wait for it."""

    def __init__(self, event: int, queue: int) -> None:
        super().__init__(cl.Event.from_int_ptr(event))
        self._queue = own_object_for(cl.CommandQueue.from_int_ptr(queue))


class CopyEvent(Marker):
    def synchronize(self) -> None:
        self.events[0].wait()  # It raises if the copy failed.


class OpenCLQueue(Queue):
    def __init__(self, queue: cl.CommandQueue) -> None:
        unordered = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        super().__init__(queue, in_order=not unordered)
        self.address, self.is_observed = queue.int_ptr, sees_pyopencl()
        # Leaving `with queue:` retires the user's Python object, but blocks may still wait on the queue.
        self.native = queue if is_devmems(queue) else own_object_for(queue)
        self._is_oclgrind = queue.device.platform.name == "Oclgrind"
        self._chaining = threading.RLock()
        self._last_barrier: cl.Event | None = None
        self.is_default = False  # If it is, `Context.queue` gives it to the program at any time.

    def is_abandoned(self) -> bool:
        with self._chaining:
            if self._last_barrier is not None and Marker(self._last_barrier).done:
                self._last_barrier = None  # Or it would count as a reference.
        if not self.is_unlikely_to_return():
            return False
        # The driver counts our two objects. Another wrapper or an event would be a way back to the queue.
        return self.native.reference_count - own_references_to(self.address) <= 2

    def is_unlikely_to_return(self) -> bool:
        return not self.is_default and self._has_the_only_reference()

    def record(self) -> Marker:
        marker = Marker(cl.enqueue_marker(self.native))
        self._flush()  # Or the driver may never start the marker that another queue waits for.
        return marker

    def _flush(self) -> None:
        # Oclgrind runs a queue's work inside a flush, which would wait for the program's user events.
        if not (self._is_oclgrind and has_open_user_event(self.native.context.int_ptr)):
            self.native.flush()

    def wait(self, event: Marker) -> None:
        if event.events:
            self._barrier(*event.events)

    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        # Not a blocking copy, for which PoCL waits for all the other work on an out-of-order queue.
        as_devmem(cl.enqueue_copy, self.native, handle, host, dst_offset=offset, is_blocking=False).wait()

    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        as_devmem(cl.enqueue_copy, self.native, host, handle, src_offset=offset, is_blocking=False).wait()

    def start_upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> CopyEvent:
        return self._started(
            as_devmem(cl.enqueue_copy, self.native, handle, host, dst_offset=offset, is_blocking=False)
        )

    def start_download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> CopyEvent:
        return self._started(
            as_devmem(cl.enqueue_copy, self.native, host, handle, src_offset=offset, is_blocking=False)
        )

    def _started(self, event: cl.Event) -> CopyEvent:
        self._flush()
        return CopyEvent(event)

    def fill(self, handle: Any, offset: int, pattern: bytes, nbytes: int) -> None:
        self._then(
            as_devmem(
                cl.enqueue_fill_buffer, self.native, handle, np.frombuffer(pattern, np.uint8), offset, nbytes
            )
        )

    def copy(self, target: Any, target_offset: int, source: Any, source_offset: int, nbytes: int) -> None:
        self._then(
            as_devmem(
                cl.enqueue_copy,
                self.native,
                target,
                source,
                byte_count=nbytes,
                dst_offset=target_offset,
                src_offset=source_offset,
            )
        )

    def distance(self, target: Any, source: Any) -> int | None:
        (target_root, target_start), (source_root, source_start) = _place(target), _place(source)
        return target_start - source_start if target_root == source_root else None

    def _then(self, event: cl.Event) -> None:
        if not (self.in_order or self.is_observed):
            self._barrier(event)

    def _barrier(self, *events: cl.Event) -> None:
        if self.in_order:
            cl.enqueue_barrier(self.native, wait_for=events)
            return
        # On an out-of-order queue, PoCL makes later work wait only for the latest barrier. So each of ours
        # also waits for the one before.
        with self._chaining:
            earlier = [] if self._last_barrier is None else [self._last_barrier]
            self._last_barrier = cl.enqueue_barrier(self.native, wait_for=[*events, *earlier])


def _place(handle: Any) -> tuple[int, int]:
    """The driver allocation that a buffer or sub-buffer is in, and its offset there."""
    parent = handle.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (handle.int_ptr, 0) if parent is None else (parent.int_ptr, handle.offset)

"""Transfers and ordering on one CUDA stream."""

from __future__ import annotations

import threading
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.backend import Lane

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import numpy as np
    from numpy.typing import NDArray

LEGACY, PER_THREAD = 1, 2  # cudaStreamLegacy and cudaStreamPerThread.
_INVALID_HANDLE = 400  # cudaErrorInvalidResourceHandle

_this_thread = threading.local()


def thread_key() -> object:
    """Unlike a thread's id, never reused by a later thread."""
    return _this_thread.__dict__.setdefault("key", object())


def is_stream(value: object) -> bool:
    return isinstance(value, (cupy.cuda.Stream, cupy.cuda.ExternalStream))


def on_device(index: int) -> AbstractContextManager[object]:
    return nullcontext() if runtime.getDevice() == index else cupy.cuda.Device(index)


class Stream(Lane):
    """`owned` says that holding `stream` keeps it alive. If not, no event may wait to be recorded on it."""

    def __init__(self, stream: Any, pointer: int, index: int, *, owned: bool) -> None:
        super().__init__(stream, in_order=owned and pointer != PER_THREAD)
        self._pointer = pointer
        self._index = index
        self._thread = thread_key() if pointer == PER_THREAD else None

    @property
    def pointer(self) -> int:
        # No thread can name another's per-thread stream, but the legacy stream is ordered with them all.
        return LEGACY if self._thread is not None and self._thread is not thread_key() else self._pointer

    def record(self) -> cupy.cuda.Event:
        with on_device(self._index):
            event = cupy.cuda.Event(disable_timing=True)
            try:
                runtime.eventRecord(event.ptr, self.pointer)
            except runtime.CUDARuntimeError as error:
                if error.status != _INVALID_HANDLE:
                    raise
                runtime.deviceSynchronize()  # Its owner has destroyed the stream, whose work may still run.
        return event

    def wait(self, event: cupy.cuda.Event) -> None:
        with on_device(self._index):
            runtime.streamWaitEvent(self.pointer, event.ptr)

    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        self._copy(handle.ptr + offset, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice)

    def seed(self, handle: Any, host: NDArray[np.uint8]) -> None:
        with on_device(self._index):  # The driver stages pageable memory before it returns.
            runtime.memcpyAsync(
                handle.ptr, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, self.pointer
            )

    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        self._copy(host.ctypes.data, handle.ptr + offset, host.nbytes, runtime.memcpyDeviceToHost)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        with on_device(self._index):
            stream = self.pointer
            try:
                runtime.memcpyAsync(target, source, nbytes, kind, stream)
            finally:  # Also after an interrupt: the host array may be page-locked, and about to be freed.
                runtime.streamSynchronize(stream)

    def fill(self, handle: Any, pattern: bytes, nbytes: int) -> None:
        with on_device(self._index):
            runtime.memsetAsync(handle.ptr, pattern[0], nbytes, self.pointer)

    def copy(self, target: Any, offset: int, source: Any, nbytes: int) -> None:
        with on_device(self._index):
            if source.device_id == target.device_id:
                kind = runtime.memcpyDeviceToDevice
                runtime.memcpyAsync(target.ptr + offset, source.ptr, nbytes, kind, self.pointer)
            else:
                runtime.memcpyPeerAsync(
                    target.ptr + offset, target.device_id, source.ptr, source.device_id, nbytes, self.pointer
                )

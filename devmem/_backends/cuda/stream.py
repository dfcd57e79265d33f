"""Transfers and ordering on one CUDA stream."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.errors import CaptureError
from ..._core.ordering.queues import Queue
from .. import pytorch
from . import graphs
from .callbacks import Callback
from .destructor import drop_handle_on_its_device
from .driver import BesideCaptures, call_on_stream, on_device
from .events import Drain, Event, after_stream
from .graphs import LEGACY, PER_THREAD

if TYPE_CHECKING:
    from collections.abc import Hashable

    import numpy as np
    from numpy.typing import NDArray

    from ..._core.ordering import queues
    from ..._native.allocation import Allocation

_MAX_PATTERN = 256  # Bytes. A longer one is uploaded, which waits for the stream.

_this_thread = threading.local()
# By device. All contexts share them, so that a stream has one `Stream` also after `release_all()`.
known_streams: defaultdict[int, weakref.WeakValueDictionary[Hashable, Any]] = defaultdict(
    weakref.WeakValueDictionary
)


class _Life:
    """Lives as long as one thread."""


def thread_key() -> weakref.ref[_Life]:
    """Unlike a thread's id, it is never reused by a later thread, and it shows when the thread has ended."""
    return weakref.ref(_this_thread.__dict__.setdefault("life", _Life()))


def is_stream(value: object) -> bool:
    return isinstance(value, (cupy.cuda.Stream, cupy.cuda.ExternalStream))


def stream_for(stream: Any, index: int) -> Stream:
    """Ours for one of CuPy's. `index` is the device of a stream that does not know its own."""
    # A wrapper of someone else's stream does not know its device, or does not own it.
    owned = isinstance(stream, cupy.cuda.Stream) and stream.device_id >= 0
    return _find(stream, stream.ptr, stream.device_id if stream.device_id >= 0 else index, owned)


def stream_at(address: int, index: int) -> Stream:
    current = cupy.cuda.get_current_stream(index)
    if current.ptr == address or address <= LEGACY:
        return stream_for(current if current.ptr == address else cupy.cuda.Stream.null, index)
    return _find(None, address, index, False)


def _find(stream: Any, pointer: int, index: int, owned: bool) -> Stream:
    """`stream` is None if only the address is known."""
    pointer, known = pointer or LEGACY, known_streams[index]
    if pointer == PER_THREAD:
        kind: object = thread_key()
    else:
        kind = "owned" if owned or pointer == LEGACY else "address" if stream is None else "wrapped"
    found: Stream = (
        known.get((pointer, "owned"))
        or known.get((pointer, kind))
        or known.setdefault((pointer, kind), Stream(stream, pointer, index, owned=owned))
    )
    return found


class Stream(Queue):
    """`owned` says that holding `stream` keeps it alive. If not, its owner may destroy it at any time."""

    __del__ = drop_handle_on_its_device

    def __init__(self, stream: Any, pointer: int, index: int, *, owned: bool) -> None:
        super().__init__(stream, in_order=pointer != PER_THREAD)
        self.may_capture = pointer != LEGACY
        self._pointer = pointer
        self.index = index
        self._thread = thread_key() if pointer == PER_THREAD else None
        self._is_permanent = pointer in (LEGACY, PER_THREAD)
        self._owned = owned and not self._is_permanent
        self.may_be_destroyed()  # If it is PyTorch's, now is the likeliest moment to find that out.
        graphs.watch(index, self)

    @property
    def pointer(self) -> int:
        # No thread can name another's per-thread stream, but the legacy stream is ordered with them all.
        return LEGACY if self._thread is not None and self._thread != thread_key() else self._pointer

    def is_abandoned(self) -> bool:
        if self._thread is not None:
            return self._thread() is None
        return self._owned and self._has_the_only_reference()

    def may_be_destroyed(self) -> bool:
        if self._owned or self._is_permanent:
            return False
        # A program does not destroy a stream while that is a library's current one.
        current = pytorch.current_stream(self.index)
        if current is not None and current.address == self._pointer:
            self._is_permanent = current.is_permanent
            return False
        return cupy.cuda.get_current_stream(self.index).ptr != self._pointer

    def is_capturing(self) -> bool:
        with on_device(self.index):
            return not self.may_be_destroyed() and graphs.is_capturing(self.pointer)

    def record(self) -> Event | Drain:
        return self._try_to_record() or Drain(self.index, self._try_to_record)

    def _try_to_record(self) -> Event | None:
        return None if self.may_be_destroyed() else self.record_after_use()

    def record_after_use(self) -> Event:
        return after_stream(self.index, self.pointer)

    def work_that_a_capture_hides(self) -> dict[queues.Waitable, queues.Event]:
        """Events for the streams that may not record one while this captures, to be made just before."""
        found: dict[queues.Waitable, queues.Event] = {}
        graphs.ongoing()  # The events of captures that have ended are out of date.
        with suppress(CaptureError):  # A capture that devmem did not see hides it already.
            found[self] = self.record_after_use()
            legacy = stream_at(LEGACY, self.index)
            found[legacy] = legacy.record_beside_capture()
        return found

    def record_beside_capture(self) -> queues.Event:
        with graphs.beginning:
            try:
                return self.record()
            except CaptureError:
                if (earlier := graphs.work_before_capture(self)) is None:
                    raise
                return earlier

    def keep_for_graph(self, allocations: list[Allocation]) -> None:
        with on_device(self.index):
            is_capturing = not self.may_be_destroyed() and graphs.is_capturing(self.pointer)
            if is_capturing and self.pointer != LEGACY and (hold := graphs.hold_for(self.pointer)):
                hold.keep(allocations)

    def wait(self, event: Event | Drain) -> None:
        with graphs.beginning, on_device(self.index):
            if isinstance(event, Event) and not graphs.is_capturing(self.pointer):
                runtime.streamWaitEvent(self.pointer, event.handle.ptr)
                return
        event.synchronize()  # The device cannot do this waiting, so the host does.

    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        self._copy(handle.ptr + offset, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice)

    def seed(self, handle: Any, offset: int, pattern: bytes, nbytes: int) -> int:
        # A copy from ordinary host memory may wait for the stream, and a graph would read that memory at each
        # replay. Setting the pattern's bytes has neither fault.
        if len(pattern) > _MAX_PATTERN:
            return super().seed(handle, offset, pattern, nbytes)
        for byte, run in itertools.groupby(pattern):
            count = len(list(run))
            self.fill(handle, offset, bytes([byte]), count)
            offset += count
        return len(pattern)

    def check_host_access(self) -> None:
        with on_device(self.index):
            if graphs.is_capturing(self.pointer):
                raise graphs.refusal("copy between the host and the device")

    def start_upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        with on_device(self.index):
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(handle.ptr + offset, host.ctypes.data, host.nbytes, kind, self.pointer)

    def start_download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        with on_device(self.index):
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(host.ctypes.data, handle.ptr + offset, host.nbytes, kind, self.pointer)

    def start_host_copy(self, target: NDArray[np.uint8], source: NDArray[np.uint8]) -> Callback:
        callback = Callback(target, source)
        with on_device(self.index):
            call_on_stream(self.pointer, callback)
        return callback

    def copies_without_waiting(self, host: NDArray[np.uint8]) -> bool:
        with on_device(self.index):
            kind: int = runtime.pointerGetAttributes(host.ctypes.data).type
        return kind != runtime.memoryTypeUnregistered

    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        self._copy(host.ctypes.data, handle.ptr + offset, host.nbytes, runtime.memcpyDeviceToHost)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self.check_host_access()
        with on_device(self.index), BesideCaptures():
            stream = self.pointer
            try:
                runtime.memcpyAsync(target, source, nbytes, kind, stream)
            finally:  # Also after an interrupt: the host array may be page-locked, and about to be freed.
                runtime.streamSynchronize(stream)

    def fill(self, handle: Any, offset: int, pattern: bytes, nbytes: int) -> None:
        with on_device(self.index):
            runtime.memsetAsync(handle.ptr + offset, pattern[0], nbytes, self._for_work())

    def copy(self, target: Any, target_offset: int, source: Any, source_offset: int, nbytes: int) -> None:
        into, out_of = target.ptr + target_offset, source.ptr + source_offset
        with on_device(self.index):
            stream = self._for_work()
            if source.device_id == target.device_id:
                runtime.memcpyAsync(into, out_of, nbytes, runtime.memcpyDeviceToDevice, stream)
            else:
                runtime.memcpyPeerAsync(into, target.device_id, out_of, source.device_id, nbytes, stream)

    def _for_work(self) -> int:
        """The stream's address, for a fill or a copy on the device. A capture records those."""
        stream = self.pointer
        if stream == LEGACY and graphs.is_capturing(stream):
            raise graphs.refusal("use the default stream")
        return stream

    def distance(self, target: Any, source: Any) -> int:
        return int(target.ptr - source.ptr)

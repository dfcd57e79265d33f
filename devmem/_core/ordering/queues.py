"""Queues and fences: how the core orders work without knowing the back end."""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..errors import CaptureError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import NDArray

    from ..._native.allocation import Allocation

_SEED = 16 << 10


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Waitable(ABC):
    """Work that can be waited for: a queue's, or the host's. `handle` is the library's own object for it.

    `in_order` promises that later work, from any thread, runs after earlier work.
    """

    may_capture = False  # Whether it can record a CUDA graph.
    # Whether the observer puts devmem's commands here behind all work on their buffers, and all later work
    # behind them. It knows the queue by `address`.
    is_observed = False
    address = 0

    def __init__(self, handle: Any, in_order: bool) -> None:
        self.handle = handle
        self.in_order = in_order
        self._last_work: Event | None = None  # Recorded once the program can add no more.

    @abstractmethod
    def record(self) -> Event:
        """An event that completes after all work queued so far. Raises `CaptureError` during a capture."""

    def record_after_use(self) -> Event:
        """As `record`, right after queuing work, which shows that the queue has not been destroyed."""
        return self.record()

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Hold back later work until `event` completes, without blocking the host."""

    @abstractmethod
    def is_abandoned(self) -> bool:
        """Whether the program has no way left to add work. Say no when in doubt."""

    def is_unlikely_to_return(self) -> bool:
        """Whether a pool may forget it. A wrong yes costs only time."""
        return self.is_abandoned()

    def may_be_destroyed(self) -> bool:
        """Whether it is another library's, which may have destroyed it since the program last named it."""
        return False

    def is_capturing(self) -> bool:
        """Whether its work is being recorded in a CUDA graph, and not run."""
        return False

    def record_beside_capture(self) -> Event:
        """As `record`. Where a capture forbids that, it gives an event from just before, if there is one."""
        return self.record()

    def follow(self, other: Waitable) -> None:
        """Hold back later work until the work now queued on `other` is done."""
        if other is self and self.in_order:
            return
        try:
            event = other.record()
        except CaptureError:
            if self.is_capturing():  # Within a graph, the program orders its streams by itself.
                return
            event = other.record_beside_capture()
        self.wait(event)

    def is_finished(self) -> bool:
        """Whether it is abandoned and its last work is done, so that nothing need ever wait for it again."""
        try:
            if self._last_work is None and self.is_abandoned():
                self._last_work = self.record()
            return self._last_work is not None and self._last_work.done
        except Exception:  # A driver error shows at the program's next real call.
            return False

    def _has_the_only_reference(self) -> bool:
        return sys.getrefcount(self.handle) <= 2  # The attribute, and the argument of this call.


class Queue(Waitable):
    """An OpenCL queue or a CUDA stream. Offsets and lengths are in bytes."""

    @abstractmethod
    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        """Copy to the device, and return once `host` may be changed."""

    @abstractmethod
    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        """Copy from the device, and return once `host` holds the bytes."""

    @abstractmethod
    def start_upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> Event | None:
        """Queue an upload. It returns the copy's own event, if the driver gives one."""

    @abstractmethod
    def start_download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> Event | None:
        """Queue a download, as `start_upload` does."""

    @abstractmethod
    def fill(self, handle: Any, offset: int, pattern: bytes, nbytes: int) -> None:
        """Queue a fill. The pattern's length is a power of two that divides `offset`, up to `max_pattern`."""

    @abstractmethod
    def copy(self, target: Any, target_offset: int, source: Any, source_offset: int, nbytes: int) -> None:
        """Queue a copy between two ranges that do not overlap."""

    @abstractmethod
    def distance(self, target: Any, source: Any) -> int | None:
        """How far one handle's start lies after the other's. None if they cannot share memory."""

    def seed(self, handle: Any, offset: int, pattern: bytes, nbytes: int) -> int:
        """Begin a fill that `fill` cannot do. Writes `pattern` at least once, and returns the bytes done."""
        repeated = pattern * max(min(nbytes, _SEED) // len(pattern), 1)
        self.upload(handle, offset, np.frombuffer(repeated, np.uint8))
        return len(repeated)

    def start_host_copy(self, target: NDArray[np.uint8], source: NDArray[np.uint8]) -> object:
        """Queue a copy within the host, if `copies_without_waiting` may say no. Keep the result till then."""
        raise NotImplementedError

    def keep_for_graph(self, allocations: list[Allocation]) -> None:
        """If it is capturing a graph, keep their memory for as long as that lives."""

    def check_host_access(self) -> None:
        """Raise `CaptureError` if it cannot copy to or from the host now."""

    def copies_without_waiting(self, host: NDArray[np.uint8]) -> bool:
        """Whether `start_upload` and `start_download` return at once for this memory."""
        return True


class Fence:
    """The work queued on a queue so far. Making or polling one never raises, as closing must not."""

    def __init__(self, queue: Waitable | None, event: Event | None = None) -> None:
        """With an event and no queue, it stands for that work alone."""
        self._queue = queue
        self._event = event
        self.done()

    def event(self) -> Event:
        # After a driver error a later event serves as well: it covers the same work and more.
        if self._event is None:
            assert self._queue is not None
            self._event = self._queue.record()
        return self._event

    def done(self) -> bool:
        try:
            return self.event().done
        except Exception:
            return False


def all_done(fences: Iterable[Fence], timeout: float = 0.0) -> bool:
    """Whether the fences pass within `timeout` seconds."""
    start = time.monotonic()
    for fence in fences:
        while not fence.done():
            if (waited := time.monotonic() - start) >= timeout:
                return False
            time.sleep(0.00005 + waited / 32)  # Asking less often leaves the cores to a CPU device.
    return True

"""What a back end provides. It moves bytes and orders work; every decision is made in the core."""

from __future__ import annotations

import itertools
import time
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .errors import OutOfMemoryError
from .sizes import format_bytes

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable
    from contextlib import AbstractContextManager

    import numpy as np
    from numpy.typing import NDArray

    from .arena import Allocator
    from .lease import Grip, Lease

_lane_numbers = itertools.count()


@dataclass(frozen=True)
class DeviceInfo:
    """One device: the `id` that `context()` takes, its name, its size and its largest allocation."""

    id: str
    name: str
    total_bytes: int
    max_alloc_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.id}  {self.name}, {format_bytes(self.total_bytes)} "
            f"(largest allocation {format_bytes(self.max_alloc_bytes)})"
        )


class Meter(Protocol):
    """Asks what this process uses. Devices that share their memory share one meter."""

    def process_bytes(self) -> int | None:
        """Bytes in use, less what the library merely caches; None where the driver will not say."""


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Lane(ABC):
    """A queue or stream. `in_order` promises that later work, from any thread, runs after earlier work."""

    def __init__(self, queue: Any, in_order: bool) -> None:
        self.queue = queue
        self.in_order = in_order
        self.tag = next(_lane_numbers) << 49  # Added to a size, it keys the quick list.

    @abstractmethod
    def record(self) -> Event:
        """An event that completes after all work queued so far."""

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Hold back later work until `event` completes, without blocking the host."""

    @abstractmethod
    def upload(self, handle: Any, offset: int, host: NDArray[np.uint8]) -> None:
        """Copy to the device, and return once `host` may be changed."""

    @abstractmethod
    def download(self, host: NDArray[np.uint8], handle: Any, offset: int) -> None:
        """Copy from the device, and return once `host` holds the bytes."""

    @abstractmethod
    def fill(self, handle: Any, pattern: bytes, nbytes: int) -> None:
        """Queue a fill. The pattern's length is a power of two, at most the device's `max_pattern`."""

    @abstractmethod
    def copy(self, target: Any, offset: int, source: Any, nbytes: int) -> None:
        """Queue a copy from the start of `source` to `offset` in `target`."""

    def seed(self, handle: Any, host: NDArray[np.uint8]) -> None:
        """Upload a few bytes of ordinary host memory, if possible without waiting for earlier work."""
        self.upload(handle, 0, host)

    def follow(self, other: Lane) -> None:
        """Hold back later work until the work now queued on `other` is done."""
        if other is not self or not self.in_order:
            self.wait(other.record())


class Fence:
    """The work queued on a lane so far. Making or polling one never raises, as closing must not."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._event: Event | None = None
        self.done()

    def event(self) -> Event:
        # After a driver error a later event serves as well: it covers the same work and more.
        if self._event is None:
            self._event = self._lane.record()
        return self._event

    def done(self) -> bool:
        try:
            return self.event().done
        except Exception:
            return False


def all_done(fences: Iterable[Fence], timeout: float = 0.0) -> bool:
    """Whether the fences pass within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    for fence in fences:
        while not fence.done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0002)
    return True


class Device(ABC):
    """One native context on one device."""

    backend: str
    alignment: int
    max_pattern: int
    native_key: object = None  # Equal for devices over the same native context.
    adopted = False
    has_other_lanes = False  # Whether it was ever shown a queue besides its default.
    # The library's own error is mixed in, so that code written for the library still catches it.
    allocator_error: type[OutOfMemoryError] = OutOfMemoryError
    # Where the library has a current device and stream: `current_index()`, `current_queue(index)`.
    index: int = 0
    current_index: Callable[[], int] | None = None
    current_queue: Callable[[int], Any] | None = None

    def __init__(self, info: DeviceInfo, handle: Any, meter: Meter | None) -> None:
        self.info = info
        self.handle = handle
        self.meter = meter
        self.lanes: weakref.WeakValueDictionary[Hashable, Lane] = weakref.WeakValueDictionary()

    def known_lanes(self) -> list[Lane]:
        return [lane for lane in (weak() for weak in self.lanes.valuerefs()) if lane is not None]

    @abstractmethod
    def lane(self, queue: Any = None) -> Lane:
        """The lane of `queue`, or the default one. Raises ValueError if it cannot reach this memory."""

    @abstractmethod
    def owns(self, queue: Any) -> bool:
        """Whether `queue` belongs to this native context and device."""

    @abstractmethod
    def reaches(self, other: Device) -> bool:
        """Whether a lane here can copy from memory on `other`."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A committed segment that frees itself if dropped, or None when the driver is full."""

    @abstractmethod
    def free(self, memory: Any, fences: list[Fence]) -> None:
        """Give a segment back. The driver must not reuse it before `fences` pass."""

    @abstractmethod
    def wrap(self, lease: Lease, token: object) -> Any:
        """The native handle of a lease's block. It, and all that is made from it, keeps `token` alive."""

    @abstractmethod
    def array(self, grip: Grip, shape: tuple[int, ...], dtype: np.dtype[Any], allocator: Allocator) -> Any:
        """The library's array over a buffer's memory."""

    @abstractmethod
    def lease_of(self, value: object) -> Lease | None:
        """The lease under one of the library's arrays or handles."""

    @abstractmethod
    def origin(self, lane: Lane) -> Any:
        """The argument for `context()` under which work on `lane` can go on after this context closes."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Make this the library's current device for a while."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def trim_library(self) -> int:
        """Empty the library's own caches for this device, and return the bytes given back."""

    @abstractmethod
    def close(self) -> Callable[[], str | None] | None:
        """Drop every native object. May return a check that later says what still pins the context."""

    def staging(self, nbytes: int) -> NDArray[np.uint8] | None:
        """Host memory from which uploads are faster, where there is such a thing."""
        return None

    def dlpack_device(self) -> tuple[int, int]:
        raise BufferError(f"{self.info.id} memory cannot be shared with CuPy or through DLPack. Use get().")

    def dlpack_lane(self, stream: int | None) -> Lane | None:
        """The lane of a DLPack consumer's stream; None if it asks for no ordering."""
        raise NotImplementedError

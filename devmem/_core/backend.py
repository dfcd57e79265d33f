"""What a back end provides. It moves bytes and orders work; every decision is made in the core."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .errors import OutOfMemoryError
from .units import format_bytes
from .weak import live_values

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable
    from contextlib import AbstractContextManager

    import numpy as np
    from numpy.typing import NDArray

    from .._native.allocation import Allocation, Allocator, Keepalive, RevocableHandle
    from .ordering.current_queues import CurrentQueues
    from .ordering.queues import Fence, Queue, Waitable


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

    name: str
    counts_host_memory: bool
    is_slow: bool  # Too slow to ask in every step of a loop.

    def process_bytes(self) -> int | None:
        """None where the driver will not say."""

    def card_bytes(self) -> int | None:
        """What all processes use together, where that is known."""

    def obstacle(self) -> str | None:
        """Why it gives neither figure, if that is so."""


class LibraryPool(NamedTuple):
    """What another library's allocator has on one device."""

    library: str
    device_id: str
    in_use: int
    cached: int
    how_to_empty: str  # The call that gives the cache back.
    is_growing: bool = False  # It waits for the driver, so a meter may or may not show that memory yet.


class DeviceState(NamedTuple):
    """What a library knows of a device just now."""

    free_bytes: int | None  # By the driver, which counts all processes.
    room_in_pool: int | None  # What the limit of the library's own pool still allows, if it has one.
    has_context: bool


class Region(NamedTuple):
    """Bytes on a device, and a queue that is behind the work on them.

    A queue can copy between regions of the same `address_space`. `allocation` is None unless the memory is
    devmem's.
    """

    address_space: object
    queue: Queue
    handle: Any
    offset: int
    nbytes: int
    allocation: Allocation | None


class DeviceArray(NamedTuple):
    """Another library's array, in C order. The region's handle keeps its memory.

    Without `is_ordered`, the array's owner writes to it on a queue that devmem does not know.
    """

    region: Region
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_ordered: bool = True


class TooLargeError(Exception):
    """The driver gives no single allocation of this size, however much is free."""


class PinnedSegment(Protocol):
    """Page-locked host memory that frees itself if dropped."""

    address: int

    def free(self) -> None: ...


class MemorySource(ABC):
    """Where a pool gets its segments."""

    info: DeviceInfo
    alignment: int
    native_key: object = None  # Equal for sources over the same native context.
    is_observed = False  # Whether devmem sees each command on this memory, which is then a `WholeMemory`.
    may_reuse = True
    # Where the library has a current device and stream: `current_index()`, `current_queue(index)`.
    index: int = 0
    current_index: Callable[[], int] | None = None
    current_queue: Callable[[int], Any] | None = None
    current_queues: CurrentQueues | None = None
    # `capture_probe(index, queue, is_current)` says quickly whether a CUDA graph may be being captured.
    capture_probe: Callable[[int, Any, bool], bool] | None = None

    @abstractmethod
    def queue(self, handle: Any = None) -> Waitable:
        """Ours for the library's queue, or the default. ValueError if it cannot reach this memory."""

    @abstractmethod
    def owns(self, handle: Any) -> bool:
        """Whether the library's queue belongs to this native context and device."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A committed segment that frees itself if dropped, or None when the driver is full.

        Raises `TooLargeError`.
        """

    @abstractmethod
    def free(self, memory: Any, fences: list[Fence]) -> None:
        """Give a segment back. The driver must not reuse it before `fences` pass."""

    @abstractmethod
    def wrap(self, allocation: Allocation, keepalive: Keepalive | None) -> Any:
        """The native handle of an allocation's block. It, and all that is made from it, holds `keepalive`."""

    @abstractmethod
    def trim_library(self, *, thorough: bool = False) -> int:
        """Empty the libraries' own caches for this device, and return the bytes given back.

        With `thorough`, it may search all of Python's objects for them.
        """

    def library_pools(self) -> list[LibraryPool]:
        """What other libraries' allocators have, on this device and perhaps on others."""
        return []

    def work_on(self, memory: Any) -> list[Fence]:
        """The unfinished commands on a segment, where devmem sees them."""
        return []

    def may_be_waiting_for_the_program(self) -> bool:
        """Whether some queued work may start only after a later call by the program."""
        return False

    def in_pages(self, nbytes: int) -> int:
        """What the driver really sets aside for a segment of this size."""
        return nbytes

    def capturing_queue(self) -> Queue | None:
        """The calling thread's current queue, if that is capturing a CUDA graph."""
        return None

    def keep_for_graphs(self, allocation: Allocation) -> None:  # noqa: B027
        """The program gets an array or handle now, which it may give to any graph that is being captured."""


class Device(MemorySource):
    """One native context on one device."""

    backend: str
    address_space: object
    max_pattern: int
    max_pinned_bytes: int | None = None
    page_size = 1  # The driver gives whole pages to a large allocation.
    keeps_buffers_whole = False
    adopted = False
    is_cpu = False
    # The work on every queue, where the library's copies to and from a host array do not keep that array.
    all_work: Waitable | None = None
    # The library's own error is mixed in, so that code written for the library still catches it.
    allocator_error: type[OutOfMemoryError] = OutOfMemoryError

    def __init__(self, info: DeviceInfo, handle: Any, meter: Meter | None) -> None:
        self.info = info
        self.handle = handle
        self.meter = meter
        self.queues: weakref.WeakValueDictionary[Hashable, Queue] = weakref.WeakValueDictionary()

    def known_queues(self) -> list[Queue]:
        return live_values(self.queues)

    @abstractmethod
    def queue(self, handle: Any = None) -> Queue: ...

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> PinnedSegment | None:
        """None when the driver has no more. It must not wait for the program's queues."""

    @abstractmethod
    def service_queue(self) -> Queue:
        """devmem's own queue, which never waits for the program's work."""

    def download_idle(self, host: NDArray[np.uint8], allocation: Allocation) -> None:
        """Copy out an allocation whose work is done. The caller holds its keepalive.

        It does not wait for work that another thread queues meanwhile. The caller must then discard the copy.
        """
        self.service_queue().download(host, self.wrap(allocation, allocation.hold()), 0)

    @abstractmethod
    def span(self, memory: Any, offset: int, nbytes: int) -> Any:
        """A handle of an aligned piece of a segment, for use on the service queue."""

    @abstractmethod
    def finish_unless_stuck(self, fences: list[Fence]) -> bool:
        """Wait for the fences, unless that could hang or is forbidden now. Says whether they have passed."""

    @abstractmethod
    def data(self, handle: Any, offset: int, nbytes: int) -> Any:
        """A handle of a buffer or a part. It holds the whole. ValueError for a misaligned part."""

    @abstractmethod
    def array(
        self,
        memory: RevocableHandle,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: Allocator,
    ) -> Any:
        """The library's array over a buffer's memory, from `offset`."""

    @abstractmethod
    def origin(self, queue: Queue) -> Any:
        """The argument for `context()` under which work on `queue` can go on after this context closes."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Make this the library's current device for a while."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def close(self) -> Callable[[], str | None] | None:
        """Drop every native object. May return a check that later says what still holds the context."""

    def bypass_queue(self) -> Queue | None:
        """Another queue than the default, if that one may be held up by work that waits for the program."""
        return None

    def name_default_queue(self, given: Any) -> None:
        """The program gave this object to `context()`. If it stands for the default queue, hand it out."""

    def dlpack_device(self) -> tuple[int, int]:
        raise BufferError(f"{self.info.id} memory cannot be shared with CuPy or through DLPack. Use get().")

    def dlpack_queue(self, stream: int | None) -> Queue | None:
        """The queue of a DLPack consumer's stream; None if it asks for no ordering."""
        raise NotImplementedError

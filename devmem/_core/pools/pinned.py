"""A pool of page-locked host memory: the same block pool as for a device, over the host's segments."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..._native.allocation import Allocator
from ..backend import DeviceInfo, MemorySource
from ..errors import OutOfMemoryError
from ..ledger import ledger
from ..ordering import queue_uses
from ..ordering.queues import Waitable
from .policy import new_pool
from .splitting import Splitting

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._native.allocation import Allocation, Keepalive, Loan, NativePool
    from ..._native.block_pool import Segment
    from ..backend import Device
    from ..ordering.free_lists import QueueFreeList
    from ..ordering.queues import Event, Fence, Queue
    from .policy import CachingPool, Policy

PinnedPool: TypeAlias = "NativePool[QueueFreeList, PinnedSource, Policy]"

_HEADROOM = 1.5


class PinnedBlock:
    """What NumPy arrays over pinned memory have as their base, and so keep alive."""

    def __init__(self, address: int, nbytes: int, keepalive: Keepalive | None) -> None:
        self.keepalive = keepalive
        self.loan: Loan | None = None
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def pinned_allocation(array: NDArray[Any]) -> Allocation | None:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.keepalive.allocation if isinstance(base, PinnedBlock) and base.keepalive else None


class _Host(Waitable):
    """The host's work is done when its call returns. A running copy holds its block by itself."""

    done = True

    def record(self) -> _Host:
        return self

    def synchronize(self) -> None:
        pass

    def wait(self, event: Event) -> None:
        event.synchronize()

    def is_abandoned(self) -> bool:
        return False


class PinnedSource(MemorySource):
    def __init__(self, device: Device) -> None:
        import psutil  # Here, as it is slow to import.

        ram = psutil.virtual_memory().total
        largest = ram if device.max_pinned_bytes is None else min(ram, device.max_pinned_bytes)
        self.info = DeviceInfo(f"the host (pinned for {device.info.id})", "host memory", ram, largest)
        self.alignment = device.alignment
        self.native_key = device.native_key
        self._device = device
        self._host = _Host(None, in_order=True)

    def queue(self, handle: Any = None) -> Waitable:
        return self._host

    def owns(self, handle: Any) -> bool:
        return False

    def allocate(self, nbytes: int) -> Any:
        return self._device.allocate_pinned(nbytes)

    def free(self, memory: Any, fences: list[Fence]) -> None:
        for fence in fences:
            fence.event().synchronize()
        memory.free()

    def wrap(self, allocation: Allocation, keepalive: Keepalive | None) -> PinnedBlock | None:
        if (segment := allocation.segment) is None:
            return None
        return PinnedBlock(segment.memory.address + allocation.offset, allocation.nbytes, keepalive)

    def trim_library(self, *, thorough: bool = False) -> int:
        return self._device.trim_library(thorough=thorough)

    def capturing_queue(self) -> Queue | None:
        return self._device.capturing_queue()

    def keep_for_graphs(self, allocation: Allocation) -> None:
        self._device.keep_for_graphs(allocation)

    def lend(self, block: PinnedBlock) -> NDArray[np.uint8]:
        """An array for the program, which may give it to a copy on any queue."""
        if self._device.all_work is not None and block.keepalive is not None:
            allocation, block = block.keepalive.allocation, copy.copy(block)
            block.loan = allocation.lend()
            queue_uses.note(allocation, self._device.all_work)
            self.keep_for_graphs(allocation)
        return np.asarray(block)


class _NeverGivingBack(Splitting):
    """It never gives a segment back in order to grow, because on CUDA that waits for all queued work.

    So it splits any segment for any request. And once a request has outgrown an idle segment, it takes half
    as much again, so that a buffer that keeps growing does not leave a segment behind at each size.
    """

    def make_room(
        self, pool: CachingPool, allocation: Allocation, size: int, room: int, pressed: bool
    ) -> list[Segment] | None:
        return None if pool.take_anywhere(allocation) else []

    def segment_size(self, pool: CachingPool, size: int) -> int:
        has_outgrown = self._smallest_large_unit < size and pool.idle_segments(1)
        roomy = int(size * _HEADROOM) // pool.source.alignment * pool.source.alignment if has_outgrown else 0
        return max(super().segment_size(pool, size), min(roomy, pool.source.info.max_alloc_bytes))


def new_pinned_pool(device: Device, *, pooling: bool) -> PinnedPool:
    source = PinnedSource(device)
    account = ledger.pinned_account(device.info.id, source.info)
    return new_pool(source, account, _NeverGivingBack(), source.info.total_bytes, pooling=pooling)


def stage(pool: PinnedPool, nbytes: int) -> NDArray[np.uint8]:
    """An array that owns its memory, for a transfer to pass through."""
    return np.asarray(Allocator(pool, None, lambda: pool, OutOfMemoryError)(nbytes))

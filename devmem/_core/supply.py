"""What a pool does when no cached block fits: when to grow, what to give back, and how to run out."""

from __future__ import annotations

import gc
import itertools
import threading
from collections import deque
from typing import TYPE_CHECKING

from .blocks import SMALL, Block, Segment
from .departures import outstanding
from .errors import OutOfMemoryError, ReleasedError
from .gate import gate
from .leaks import setting
from .ledger import ledger
from .shortage import explain_shortage

if TYPE_CHECKING:
    from .backend import Fence, Lane
    from .heap import Heap
    from .lease import Lease

_SLACK = 1.15  # Reserved over peak in use, above which idle segments go back before the pool grows.
_BACKLOG = 3  # Reserved over peak in use, above which queues wait for each other and the pool stops growing.
_MIN_BACKLOG = 64 << 20
_MIN_SEGMENT = 256 << 10
_SMALL_SEGMENT = 2 << 20
_FIRST_SPLIT_RATIO = 16  # How many times its size an idle segment may be, for a young pool to split it.
_ALIKE = 1.2  # A segment up to this much larger than one that was given back counts as that one's return.
_PATIENCE = 1.0  # Seconds. The work may wait on an event that only the calling thread can set.

_numbers = itertools.count()
_growth_locks: dict[str, threading.RLock] = {}


class Supply:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.closed = False
        self._pooling = setting("DEVMEM_POOL", True)
        self._returned: deque[int] = deque(maxlen=64)
        # Driver calls are made outside the gate. This keeps two threads from growing into the same room.
        self._growing = _growth_locks.setdefault(heap.account.id, threading.RLock())

    def serve(self, lease: Lease, lane: Lane, size: int, error: type[OutOfMemoryError]) -> None:
        """Give `lease` a block of `size` bytes, or raise."""
        heap = self.heap
        if lease.nbytes > min(heap.limit, heap.account.capacity, heap.device.info.max_alloc_bytes):
            raise error(self._explain(lease))
        if gate.entered() or not size:
            self._serve_aside(lease, error)
            return
        if self._grow(lease, lane, size, False):
            return
        for relieve in (self._await_frees, self._trim_device, self._collect):
            relieve(lane, size)
            if self._grow(lease, lane, size, True):
                return
        raise error(self._explain(lease))

    def check_open(self) -> None:
        if self.closed:
            raise ReleasedError(
                f"this pool on {self.heap.account.id} is closed. Make a new Pool, "
                "or call devmem.context() for a new context after release_all()."
            )

    def await_departures(self) -> None:
        outstanding(self.heap.account, _PATIENCE)

    def _grow(self, lease: Lease, lane: Lane, size: int, pressed: bool) -> bool:
        heap = self.heap
        with self._growing:
            self.check_open()
            if gate.run(self._make_room, lease, lane, size, pressed):
                return True
            # A loop that runs ahead of the device must not pile up segments that it has given back.
            if sum(each.size for each in outstanding(heap.account)) > self._backlog(size):
                self.await_departures()
            room = self._room()
            wanted = size if pressed or not self._pooling else self._segment_size(size)
            # Under a tight limit, take no more than half of what is left unless the request needs it.
            wanted = max(size, min(wanted, room // 2 // heap.device.alignment * heap.device.alignment))
            shared = self._pooling and wanted <= min(room, heap.device.info.max_alloc_bytes)
            if not shared:
                size = wanted = lease.nbytes
            memory = self._allocate(wanted) if wanted <= room else None
            if memory is None:
                return gate.run(self._scavenge, lease, lane, size)
            segment = Segment(memory, wanted, next(_numbers), size, shared)
            segment.recurring = size >= SMALL and any(
                wanted <= each * _ALIKE for each in list(self._returned)
            )
            if not gate.run(self._install, segment, lease, lane, size):
                segment.memory = memory = None
                self.check_open()
            return True

    def _allocate(self, nbytes: int) -> object:
        try:
            return self.heap.device.allocate(nbytes)
        except Exception:
            self.check_open()  # The context was closed under this call.
            raise

    def _room(self) -> int:
        heap, leaving = self.heap, list(self.heap.account.departures)
        return min(
            heap.limit - heap.reserved - sum(each.size for each in leaving if each.heap is heap),
            heap.account.capacity - heap.account.reserved - sum(each.size for each in leaving),
        )

    def _backlog(self, size: int) -> int:
        return max(_BACKLOG * max(self.heap.peak, self.heap.in_use + size), _MIN_BACKLOG)

    def _segment_size(self, size: int) -> int:
        """Room for more requests like this one, but only a small part of what the pool already holds."""
        share = max(self.heap.peak, self.heap.in_use) // 16
        if size < SMALL:
            wanted = min(max(share, _MIN_SEGMENT, 2 * size), _SMALL_SEGMENT)
        else:
            wanted = min(share, 16 * size)
        return max(min(wanted, self.heap.device.info.max_alloc_bytes) // size, 1) * size

    def _make_room(self, lease: Lease, lane: Lane, size: int, pressed: bool) -> bool:
        """Serve the lease without growing if that is better. Otherwise give back what growth makes spare."""
        heap = self.heap
        if self.closed or not self._pooling:
            return False
        if lease.accept(heap.find(size, lane)):
            return True
        grown = heap.reserved + self._segment_size(size)
        if grown > self._backlog(size) and lease.accept(heap.find_behind(size, lane)):
            return True
        ceiling = int(_SLACK * max(heap.peak, heap.in_use + size)) + 2 * _MIN_SEGMENT
        excess = max(grown - ceiling, size - self._room())

        def is_near(segment: Segment) -> bool:
            return min(size, segment.unit) >= SMALL and segment.unit <= size * _FIRST_SPLIT_RATIO

        # Unless the pool has outgrown a segment, nothing says that it will need its large ones whole.
        has_outgrown = self._returned or any(SMALL <= each.unit < size for each in heap.segments)
        if not has_outgrown and lease.accept(heap.find_where(size, lane, is_near)):
            return True
        if excess <= 0 and not pressed:
            return False
        idle = sorted(heap.idle(None if pressed else lane), key=lambda each: each.size)
        # Giving up segments that are too small is cheap. A larger one that was given back once, and then
        # needed again, is split instead, so that a loop does not thrash.
        is_cheap = sum(each.size for each in idle if each.size < size) >= excess
        if not is_cheap and lease.accept(heap.find_where(size, lane, lambda each: each.recurring)):
            return True
        for segment in idle:
            if excess <= 0 and not pressed:
                break
            excess -= segment.size
            self._returned.append(segment.size)
            heap.drop(segment)
        return False

    def _scavenge(self, lease: Lease, lane: Lane, size: int) -> bool:
        size += -size % self.heap.device.alignment
        return not self.closed and lease.accept(self.heap.find_where(size, lane, lambda _: True))

    def _install(self, segment: Segment, lease: Lease, lane: Lane, size: int) -> bool:
        if self.closed:
            return False
        self.heap.add(segment)
        return lease.accept(self.heap.take_first(segment, size, lane))

    def _serve_aside(self, lease: Lease, error: type[OutOfMemoryError]) -> None:
        """Serve an empty request, or one from a handler that interrupted this thread inside the gate.

        It gets a segment to itself, which goes on the books when the gate is next free.
        """
        self.check_open()
        memory = self._allocate(lease.nbytes) if 0 < lease.nbytes <= self._room() else None
        if memory is None and lease.nbytes:
            raise error(self._explain(lease))
        segment = Segment(memory, lease.nbytes, next(_numbers), 0, False)
        block = lease.block = segment.first = Block(segment, 0, segment.size)
        block.lease = lease
        segment.taken[block] = None
        gate.submit(_Arrival(lease), True)

    def _awaited(self, lane: Lane) -> list[Fence]:
        leaving = [fence for each in list(self.heap.account.departures) for fence in each.fences]
        return leaving + self.heap.awaited(lane)

    def _await_frees(self, lane: Lane, size: int) -> None:
        for fence in gate.run(self._awaited, lane):
            fence.event().synchronize()

    def _trim_device(self, lane: Lane, size: int) -> None:
        gate.run(drop_idle, self.heap)
        if not self._over_limit(size):
            for heap in list(self.heap.account.heaps):
                gate.run(drop_idle, heap)
            self.heap.device.trim_library()
        self._await_frees(lane, size)

    def _over_limit(self, size: int) -> bool:
        """Whether the pool's own limit is what refuses a request, so that others' memory does not matter."""
        return self.heap.limit < self.heap.account.capacity and self.heap.reserved + size > self.heap.limit

    def _collect(self, lane: Lane, size: int) -> None:
        gc.collect()
        gate.run(ledger.audit)
        self._trim_device(lane, size)

    def _explain(self, lease: Lease) -> str:
        return explain_shortage(
            self.heap, lease.nbytes, self.heap.limit if self._over_limit(lease.nbytes) else None
        )


class _Arrival:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    def settle(self) -> None:
        lease = self._lease
        if lease.block is not None and lease.block.segment not in lease.heap.segments:
            # Set before the segment shows, so that a rebuild in between finds a complete lease.
            tally = lease.tally = lease.heap.account.tally(lease.place, lease.label)
            lease.heap.add(lease.block.segment)
            lease.occupy(lease.block, tally)


def drop_idle(heap: Heap) -> int:
    """Give back every idle segment, and return their size. Call it inside the gate."""
    idle = heap.idle(None)
    for segment in idle:
        heap.drop(segment)
    heap.peak = heap.in_use
    return sum(segment.size for segment in idle)


def trim_heaps(heaps: list[Heap]) -> int:
    """Give back what these heaps merely cache, and wait briefly for the driver to have it."""
    gate.check_fork()
    if gate.entered():
        return 0
    before = sum(heap.reserved for heap in heaps)
    gate.run(ledger.audit)
    for heap in heaps:
        gate.run(drop_idle, heap)
    for account in list(ledger.accounts.values()):
        outstanding(account, _PATIENCE)
    return max(before - sum(heap.reserved for heap in heaps), 0)

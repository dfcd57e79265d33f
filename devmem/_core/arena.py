"""The short path from a request to a lease, and the callable that lets a library take it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import capi
from .errors import OutOfMemoryError, ReleasedError
from .gate import COMPILED, gate
from .heap import Heap
from .leaks import capture_stack, debugging
from .lease import Lease
from .ledger import ledger
from .places import places
from .sizes import MAX_BYTES, layout
from .supply import Supply

if TYPE_CHECKING:
    from collections.abc import Callable

    from .backend import Device, Lane
    from .ledger import Account

_MAX_QUEUES = 64


class Arena:
    """The inside of a pool. Buffers keep this alive and not the `Pool`, so that a dropped one is noticed."""

    def __init__(self, context: Any, device: Device, account: Account, limit: int) -> None:
        self.context = context
        self.heap = Heap(device, account, limit)
        self.heap.arena = self  # So that its context can find it for as long as it has memory.
        self.supply = Supply(self.heap)
        self.wrap = device.wrap
        self.closed = False
        self._rounding = device.alignment - 1
        self._checked: dict[int, Callable[[], Lane | None]] = {}  # Weak references, by the id of the queue.

    def is_current(self) -> bool:
        """Whether it is open, and on the library's current device where there is such a thing."""
        current = self.heap.current_index
        return not self.closed and (current is None or current() == self.heap.index)

    def lane(self, queue: Any) -> Lane:
        """The lane of `queue`, which defaults to the context's queue or the library's current stream."""
        if queue is not None:
            lane = self.checked_lane(queue)
            if lane is not None:
                return lane
        elif not gate.forked:
            current = self.heap.current_queue
            if current is None or current(self.heap.index) is self.heap.usual_queue:
                lane = self.heap.usual_lane
                if lane is not None:
                    return lane
        return self._find_lane(queue)

    def checked_lane(self, queue: Any) -> Lane | None:
        """The lane of a queue that was found to belong here, if it can be used without asking again."""
        weak = self._checked.get(capi.address(queue))
        lane = None if weak is None or self.closed or gate.forked else weak()
        return lane if lane is not None and lane.queue is queue else None

    def _find_lane(self, queue: Any) -> Lane:
        gate.check_fork()
        self.supply.check_open()
        device = self.heap.device
        if queue is not None and not device.owns(queue):
            raise ValueError(
                f"{queue!r} belongs to another context than this one on {device.info.id}. "
                "Use devmem.alloc(..., queue=queue) or devmem.context(queue)."
            )
        lane = device.lane(queue)
        if queue is None and (lane.in_order or device.current_queue is None):
            self._remember(lane, lane.queue)
            if self.closed:  # By another thread, and a closed pool must pin nothing.
                self._remember(None, None)
        elif lane.in_order:  # Others may stand for a different lane in each thread.
            if len(self._checked) >= _MAX_QUEUES:
                self._checked.clear()
            self._checked[capi.address(queue)] = capi.weak(lane, None)
        return lane

    def _remember(self, lane: Lane | None, queue: Any) -> None:
        # Kept to the end, so that no destructor runs, and lets another thread in, between the two stores.
        previous = self.heap.usual_lane, self.heap.usual_queue
        self.heap.usual_lane, self.heap.usual_queue = lane, queue
        del previous

    def take(self, lease: Lease, lane: Lane, error: type[OutOfMemoryError]) -> None:
        """Give a started lease its block, or raise `error`."""
        if debugging[0]:
            lease.stack = capture_stack()
        size = (lease.nbytes + self._rounding) & ~self._rounding
        if COMPILED:
            taken = not gate.busy and self.take_quickly(lease, lane, size)
        else:
            taken = gate.attempt(self.take_quickly, lease, lane, size)
        if not taken:
            gate.check_fork()
            if not size or gate.entered() or not gate.run(self.take_cached, lease, lane, size):
                self.supply.serve(lease, lane, size, error)
        if ledger.observer is not None:
            ledger.observe(lease.place)

    def take_quickly(self, lease: Lease, lane: Lane, size: int) -> bool:
        """From a quick list, for a line that has allocated before. Compiled, it calls no Python code."""
        tally = self.heap.account.cached_tally(lease.place, lease.label)
        block = None if tally is None or self.closed else self.heap.pop_quick(size, lane)
        if tally is None or block is None:
            return False
        lease.occupy(block, tally)
        return True

    def take_cached(self, lease: Lease, lane: Lane, size: int) -> bool:
        return not self.closed and lease.accept(self.heap.find(size, lane))

    def close(self) -> None:
        """Close every buffer, and give back each segment now or when its last handle goes."""
        if gate.forked:
            return
        self.closed = self.supply.closed = True
        self._remember(None, None)
        place = places.caller(1)
        for lease in gate.run(self.heap.leases):
            lease.close(place)
        self.stop_caching(True)

    def stop_caching(self, wait: bool) -> None:
        self.heap.caching = False
        gate.submit(self.heap, wait)


class Shortcut:
    """The arenas that serve outside any ``with``, for as long as nothing has to be looked up again."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.arena: Arena | None = None
        self.by_queue: dict[int, Arena] = {}

    def remember(self, queue: Any, arena: Arena) -> Arena:
        if len(self.by_queue) >= _MAX_QUEUES:
            self.by_queue.clear()
        self.by_queue[capi.address(queue)] = arena
        return arena


class Allocator:
    """A pool as the callable that PyOpenCL and CuPy take. Its results own their memory."""

    def __init__(self, arena: Arena, lane: Lane | None, reopen: Callable[[], Arena]) -> None:
        device = arena.heap.device
        self._arena = arena
        self._lane = lane
        self._queue = lane.queue if lane else None
        self._reopen = reopen
        self._error = device.allocator_error

    def __call__(self, nbytes: int) -> Any:
        if type(nbytes) is not int or not 0 <= nbytes <= MAX_BYTES:
            nbytes = layout(nbytes, "u1")[2]
        arena = self._arena
        if arena.is_current():
            try:
                return self._serve(arena, arena.lane(None) if self._lane is None else self._lane, nbytes)
            except ReleasedError:  # The pool closed under this call.
                pass
        successor = self._reopen()
        return self._serve(successor, successor.lane(self._queue), nbytes)

    def _serve(self, arena: Arena, lane: Lane, nbytes: int) -> Any:
        lease = Lease.__new__(Lease) if COMPILED else Lease()
        lease.start(arena.heap, lane, nbytes, places.user(), None)
        if not nbytes:  # CuPy asks for these often, and there is nothing to track.
            return arena.wrap(lease, None)
        token = lease.watch()
        arena.take(lease, lane, self._error)
        return arena.wrap(lease, token)

"""The short path from a request to a lease, and the callable that lets a library take it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .blocks import Heap
from .errors import OutOfMemoryError, ReleasedError
from .gate import COMPILED, gate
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


class Arena:
    """The inside of a pool. Buffers keep this alive and not the `Pool`, so that a dropped one is noticed."""

    def __init__(self, context: Any, device: Device, account: Account, limit: int) -> None:
        self.context = context
        self.heap = Heap(device, account, limit)
        self.supply = Supply(self.heap)
        self.closed = False
        self._rounding = device.alignment - 1
        self._lane: Lane | None = None  # The default lane when it was last asked for.

    def lane(self, queue: Any) -> Lane:
        """The lane of `queue`, which defaults to the context's queue or the library's current stream."""
        lane = self._lane
        if queue is None and lane is not None and not gate.forked:
            current = self.heap.current_queue
            if current is None or (current(self.heap.index) is lane.queue and lane.in_order):
                return lane
        return self._find_lane(queue)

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
        if queue is None:
            self._lane = lane
            if self.closed:
                self._lane = None
        return lane

    def take(self, lease: Lease, lane: Lane, error: type[OutOfMemoryError]) -> None:
        """Give a started lease its block, or raise `error`."""
        if debugging[0]:
            lease.stack = capture_stack()
        if not (
            not gate.busy and self.take_quickly(lease) if COMPILED else gate.attempt(self.take_quickly, lease)
        ):
            gate.check_fork()
            self.supply.serve(lease, lane, (lease.nbytes + self._rounding) & ~self._rounding, error)
        if ledger.observer is not None:
            ledger.observe(lease.place)

    def take_quickly(self, lease: Lease) -> bool:
        heap, lane = self.heap, lease.lane
        tally = heap.account.cached_tally(lease.place, lease.label)
        if tally is None or lane is None or self.closed:
            return False
        block = heap.pop_quick((lease.nbytes + self._rounding) & ~self._rounding, lane)
        if block is None:
            return False
        lease.occupy(block, tally)
        return True

    def close(self) -> None:
        """Close every buffer, and give back each segment now or when its last handle goes."""
        if gate.forked:
            return
        self.closed = self.supply.closed = True
        self._lane = None
        place = places.caller(1)
        for lease in gate.run(self.heap.leases):
            lease.close(place)
        self.stop_caching(True)

    def stop_caching(self, wait: bool) -> None:
        self.heap.caching = False
        gate.submit(self.heap, wait)


class Allocator:
    """A pool as the callable that PyOpenCL and CuPy take. Its results own their memory."""

    def __init__(self, arena: Arena, lane: Lane | None, reopen: Callable[[], Arena]) -> None:
        device = arena.heap.device
        self._arena = arena
        self._lane = lane
        self._queue = lane.queue if lane else None
        self._reopen = reopen
        self._current_index = device.current_index
        self._error = device.allocator_error

    def __call__(self, nbytes: int) -> Any:
        if type(nbytes) is not int or not 0 <= nbytes <= MAX_BYTES:
            nbytes = layout(nbytes, "u1")[2]
        arena = self._arena
        if not arena.closed and (self._current_index is None or self._current_index() == arena.heap.index):
            try:
                return self._serve(arena, self._lane or arena.lane(None), nbytes)
            except ReleasedError:  # The pool closed under this call.
                pass
        successor = self._reopen()
        return self._serve(successor, successor.lane(self._queue), nbytes)

    def _serve(self, arena: Arena, lane: Lane, nbytes: int) -> Any:
        lease = Lease.__new__(Lease) if COMPILED else Lease()
        lease.start(arena.heap, lane, nbytes, places.user(), None)
        token = lease.watch()
        arena.take(lease, lane, self._error)
        return arena.heap.device.wrap(lease, token)

"""Takes one pool's guarded allocations from their first byte to the reuse of their blocks.

A check has to wait for the program's work. Where waiting could hang or is forbidden, as behind an OpenCL user
event or during a graph capture, the check is put off. If the block must go back before that work is done, it
goes unchecked, behind the work as usual.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ..errors import OutOfMemoryError
from ..ordering import queue_uses
from ..ordering.queues import Fence, all_done
from ..pools.trimming import is_winding_down
from .guards import BACK, FRONT, Guards

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..._native.allocation import Allocation
    from ..ordering.free_lists import QueueFreeList
    from ..pools.policy import DevicePool

_MAX_BYTES, _MAX_BLOCKS = 64 << 20, 256
_SHARE_OF_LIMIT = 4
_RECENT = 8  # A block is asked once, this many frees later, whether the program has dropped its queue.


def guards_of(allocation: Allocation) -> Guards | None:
    return cast("Guards | None", allocation.guards)


def serve(pool: DevicePool, allocation: Allocation, error: type[OutOfMemoryError]) -> None:
    """Give a new allocation a block with guards."""
    device, policy = pool.source, pool.policy
    policy.quarantine = policy.quarantine or Quarantine(pool)
    own, service = allocation.free_list, policy.free_list_of(device.service_queue())
    assert own is not None
    # Whole multiples of the alignment, so that the guards change nothing about what fits under a limit.
    front, back = max(FRONT, device.alignment), max(BACK, device.alignment)
    allocation.pad(front, back)
    # Asking on behalf of the sanitizer's queue gives a block on which the program has no work left.
    allocation.swap_free_list(own, service)
    if not pool.take(allocation):
        policy.refill(pool, allocation, error)
    guards = Guards(device, policy.account, allocation)
    guards.arm()
    allocation.swap_free_list(service, own)
    allocation.guards = guards


def _work_on(allocation: Allocation, queues: QueueFreeList) -> list[Fence]:
    """All that is queued on an allocation's block so far. `queues` is its free list."""
    return queues.new_fences() + queue_uses.seen_work(allocation)


class _Claim:
    """A claim ends when this dies. A lock would stay locked if Ctrl-C came just after it was taken."""


@contextmanager
def _claimed(allocation: Allocation) -> Iterator[Guards | None]:
    """The guards, unless another thread or an outer call is at them. A driver's error ends the block."""
    guards, claim = guards_of(allocation), _Claim()
    if guards is not None:
        winner = guards.claims.setdefault("by", weakref.ref(claim, partial(guards.claims.pop, "by")))
        guards = guards if winner() is claim else None
    try:
        with suppress(Exception):  # The program's next real call raises it. Closing must not.
            yield guards
    finally:
        del claim  # An error's traceback may keep this frame.


class Quarantine:
    """The pool keeps the freed allocations in `quarantined`, oldest first, each with its list of queues."""

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._device = pool.source

    def _service_list(self) -> QueueFreeList:
        return self._pool.policy.free_list_of(self._device.service_queue())

    def inspect(self, allocation: Allocation, *, is_awaited: bool = True) -> bool:
        """Check the guards of an allocation that is not freed. Says whether it could."""
        queues, was_read = queue_uses.queues_of(allocation), False
        with _claimed(allocation) as guards:
            if guards and queues and self._device.finish_unless_stuck(_work_on(allocation, queues)):
                guards.inspect(allocation, is_awaited=is_awaited)
                was_read = True
        if guards and allocation in self._pool.quarantined:  # Another thread freed it, and found it claimed.
            self.admit(allocation, False)
        return was_read

    def unguard(self, allocation: Allocation, take_block: Callable[[], bool]) -> bool:
        """Let `take_block` spill an open allocation, unless another thread is reading its guards."""
        was_taken = False
        with _claimed(allocation) as guards:
            if guards and (was_taken := take_block()):
                guards.forget_block()
        if guards and allocation in self._pool.quarantined:  # Another thread freed it, and found it claimed.
            self.admit(allocation, False)
        return was_taken

    def admit(self, allocation: Allocation, is_awaited: bool) -> None:
        """An allocation was freed. `is_awaited` says that a close did it, which will raise any damage."""
        pool = self._pool
        with _claimed(allocation) as guards:
            if guards and not guards.is_sealed and (queues := pool.quarantined.get(allocation)):
                guards.fences = _work_on(allocation, queues)
                if self._device.finish_unless_stuck(guards.fences):
                    self._seal(allocation, guards, is_awaited)
        if not is_winding_down(pool):
            self._keep_within_bounds()
        if is_winding_down(pool):  # Asked again, as a close in another thread passes over claimed blocks.
            for each in list(pool.quarantined):
                self._release(each)

    def _keep_within_bounds(self) -> None:
        pool = self._pool
        waiting = list(pool.quarantined)
        if len(waiting) >= _RECENT:
            self._forget_abandoned_queues(waiting[-_RECENT])
        excess = sum(each.block_size for each in waiting) - min(_MAX_BYTES, pool.limit // _SHARE_OF_LIMIT)
        for number, oldest in enumerate(waiting[:-1]):
            if excess > 0 or len(waiting) - number > _MAX_BLOCKS:
                excess -= oldest.block_size
                self._release(oldest)
            elif (guards := guards_of(oldest)) and not guards.is_sealed:
                self._look_again(oldest, inspect_sealed=False)

    def _seal(self, allocation: Allocation, guards: Guards, is_awaited: bool) -> None:
        guards.inspect(allocation, is_awaited=is_awaited)
        guards.seal()
        guards.fences = None

    def _forget_abandoned_queues(self, allocation: Allocation) -> None:
        """A sealed block keeps its queues only so that their late writes can be waited for."""
        with _claimed(allocation) as guards:
            queues = self._pool.quarantined.get(allocation)
            if guards and guards.is_sealed and queues and queues.queue.is_abandoned():
                self._pool.quarantined[allocation] = self._service_list()

    def _look_again(self, allocation: Allocation, *, inspect_sealed: bool) -> None:
        with _claimed(allocation) as guards:
            if guards is None or allocation not in self._pool.quarantined:
                return
            if guards.is_sealed and inspect_sealed:
                guards.inspect(allocation, is_awaited=False)
            elif not guards.is_sealed and guards.fences is not None and all_done(guards.fences):
                self._seal(allocation, guards, is_awaited=False)

    def _release(self, allocation: Allocation) -> None:
        pool = self._pool
        with _claimed(allocation) as guards:
            if guards is None or (target := pool.quarantined.get(allocation)) is None:
                return
            try:
                if guards.is_sealed or (guards.fences is not None and all_done(guards.fences)):
                    guards.inspect(allocation, is_awaited=False)
                    target = self._service_list()
            finally:
                guards.forget_block()
                pool.end_quarantine(allocation, target)

    def _wait_for_late_writes(self) -> None:
        """A late write is work that no allocation knows of, so this waits for every queue."""
        queues: list[Any] = [*self._device.known_queues()]
        queues += [each.queue for each in list(self._pool.quarantined.values())]
        with suppress(Exception):
            queues.append(self._device.queue())
        with suppress(Exception):
            self._device.finish_unless_stuck([Fence(each) for each in dict.fromkeys(queues)])

    def inspect_all(self) -> int:
        """Returns how many allocations' guards it could not read."""
        self._wait_for_late_writes()
        guarded = [each for each in self._pool.allocations() if each.guards is not None]
        unread = sum([not self.inspect(each, is_awaited=False) for each in guarded])
        for allocation in list(self._pool.quarantined):
            self._look_again(allocation, inspect_sealed=True)
            unread += (guards := guards_of(allocation)) is not None and not guards.is_sealed
        return unread

    def empty(self) -> None:
        if self._pool.quarantined:
            self._wait_for_late_writes()
        for allocation in list(self._pool.quarantined):
            self._release(allocation)

"""Gives a pool's segments back to the driver: one by one, in a trim, and when the pool closes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import log
from ..errors import CaptureError, ReleasedError
from ..ledger import ledger
from ..ordering import free_lists, queue_uses, releases
from ..ordering.queues import all_done
from ..units import format_bytes

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..._native.block_pool import Segment
    from ..ledger import Account
    from ..ordering.free_lists import QueueFreeList
    from .policy import CachingPool

FENCE_DELAY = 0.001  # Seconds that a fence may take to pass on a queue that is idle.
_PATIENCE = 1.0  # Seconds to wait for a free. The work may wait on an event that only this thread can set.


class SegmentRelease(releases.Release):
    """A segment that has left its pool. Until its work ends, it still counts against that pool's limit."""

    def __init__(self, pool: CachingPool, segment: Segment, waits_for: list[QueueFreeList]) -> None:
        self.pool = pool
        self.size = segment.size
        self.fences = free_lists.fences_of(waits_for) + pool.source.work_on(segment.memory)
        self._has_logged = False
        self._memory: Any = segment.memory  # None once the driver has it.
        segment.memory = None

    def is_over(self) -> bool:
        return self._memory is None and all_done(self.fences)

    def finish(self, patience: float) -> bool:
        """Hand the segment to the driver, and say whether it is gone within `patience` seconds.

        On CUDA that waits for its work. After a failure, or while a graph is being captured, the next call
        tries again.
        """
        memory, self._memory = self._memory, None
        if memory is not None:
            try:
                self.pool.source.free(memory, self.fences)
            except Exception as error:
                self._memory = memory
                releases.add(self)  # Another thread may have taken it for over meanwhile.
                if not self._has_logged and not isinstance(error, CaptureError):
                    self._has_logged = True
                    size, device = format_bytes(self.size), self.pool.source.info.id
                    log.warning("could not give %s back to %s: %s", size, device, error)
                return False
        is_gone = all_done(self.fences, patience)
        if is_gone and self._memory is None:
            releases.remove(self)
        return is_gone


def leaving(account: Account, patience: float = 0.0) -> list[SegmentRelease]:
    """The segments that a device's driver still holds, after waiting up to `patience` seconds for them."""
    found = []
    for each in list(releases.waiting):
        if type(each) is SegmentRelease and each.pool.totals is account and not each.finish(patience):
            found.append(each)
            patience = 0.0
    return found


def wait_for_driver(account: Account) -> None:
    leaving(account, _PATIENCE)


def give_back(pool: CachingPool, segments: list[Segment]) -> None:
    """It passes over any that another thread has begun to use."""
    for segment in segments:
        waits_for: list[QueueFreeList] = []
        try:
            if pool.remove_segment(segment, waits_for):
                _release(pool, segment, waits_for)
        except BaseException:
            # After Ctrl-C, a segment that has left the pool must still wait for its work.
            if waits_for and segment.memory is not None:
                _release(pool, segment, waits_for)
            raise


def _release(pool: CachingPool, segment: Segment, waits_for: list[QueueFreeList]) -> None:
    release = SegmentRelease(pool, segment, waits_for)
    releases.add(release)
    release.finish(0.0)


def empty_quarantine(pool: CachingPool) -> None:
    if pool.policy.quarantine is not None:
        pool.policy.quarantine.empty()


def drop_idle(pool: CachingPool) -> None:
    """Give back every idle segment, and judge growth afresh from here."""
    empty_quarantine(pool)
    give_back(pool, pool.idle_segments())
    pool.peak = pool.in_use - pool.surplus
    pool.policy.strategy.reset()
    _release_queues(pool)


def _release_queues(pool: CachingPool) -> None:
    """Let go of every queue that no open buffer and no unfinished work still needs."""
    for own in pool.known_free_lists():
        pool.forget_queue(own)
    all_done(free_lists.fences_of(free_lists.poll(pool, None, thorough=True)), FENCE_DELAY)
    free_lists.poll(pool, None, thorough=True)
    # Reading the lists makes the pool drop those that are empty now.
    pool.reusable_free_lists()
    pool.pending_free_lists()


def trim_pools(pools: Iterable[CachingPool]) -> int:
    """Give back what these pools cache, and wait briefly for the driver. Returns the device bytes."""
    ledger.check_fork()
    before = {pool: pool.reserved for pool in pools}
    releases.catch_up()
    for pool in before:
        for allocation in pool.allocations():
            queue_uses.forget_finished_work(allocation)
        drop_idle(pool)
    for account in ledger.all_accounts():
        wait_for_driver(account)
    return max(sum(was - pool.reserved for pool, was in before.items() if not pool.totals.on_host), 0)


def stop_caching(pool: CachingPool) -> None:
    """Give back each segment as soon as it is idle."""
    if not ledger.forked:
        pool.caching = False
        drop_idle(pool)


def is_winding_down(pool: CachingPool) -> bool:
    """Whether it was closed or dropped, so that nobody will ask it to give memory back."""
    return pool.closed or (pool.policy.pooling and not pool.caching)


def close(pool: CachingPool) -> None:
    """Close every buffer, and give back each segment now or when its last handle goes."""
    if ledger.forked:
        return
    pool.refuse_requests()
    site = ledger.sites.caller()
    for allocation in pool.allocations():
        allocation.close(site)
    stop_caching(pool)


def check_open(pool: CachingPool) -> None:
    if pool.closed:
        raise ReleasedError(
            f"this pool on {pool.policy.account.id} is closed. Make a new Pool, "
            "or call devmem.context() for a new context after release_all()."
        )

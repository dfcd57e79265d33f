"""What a pool does when no cached block fits: when to grow, what to give back, and how to run out.

The native block pool serves a request from the blocks that its queue can use at once. When nothing fits,
`CachingPool.refill` tries these in turn:

1. **Blocks that other queues are done with.** It puts a fence on each of those queues, and takes back the
   blocks whose fences have passed.
2. **Blocks that other queues still use,** once the pool holds three times its peak use. The new owner's work
   is made to wait for theirs. This stops a loop that runs ahead of the device from growing without end. It is
   not done while that work may be waiting for the program itself, behind an OpenCL user event.
3. **What its strategy chooses:** a part of a segment, or a new segment after giving others back. See
   `pools/`.

If the limit or the driver refuses the new segment, any free block will do, wherever it lies. Failing that,
the pool waits for the device, then empties every cache on it, then runs the cycle collector. It tries again
after each of those steps, and only then raises.
"""

from __future__ import annotations

import gc
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from ..backend import TooLargeError
from ..errors import CaptureError
from ..ledger import ledger
from ..ordering import queue_uses, releases
from ..ordering.queues import all_done
from ..settings import switch
from .out_of_memory import explain_cap, explain_shortage, limit_of
from .policy import QueuedPool
from .trimming import PendingFree

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..._native.allocation import Allocation
    from ..._native.block_pool import Segment
    from ..backend import MemorySource
    from ..errors import OutOfMemoryError
    from ..ledger import Account, Limit
    from ..ordering.free_lists import QueueFreeList
    from .strategy import Strategy

_BACKLOG, _MIN_BACKLOG = 3, 64 << 20
_PATIENCE = 1.0  # Seconds to wait for a free. The work may wait on an event that only this thread can set.
_FENCE_DELAY = 0.001  # Seconds that a fence may take to pass on a queue that is idle.


class _Quarantine(Protocol):
    """The sanitizer's hold on a pool's freed blocks."""

    def inspect(self, allocation: Allocation) -> bool: ...

    def inspect_all(self) -> int: ...

    def empty(self) -> None: ...


class CachingPool(QueuedPool):
    def __init__(
        self, source: MemorySource, account: Account, strategy: Strategy, limit: int, *, pooling: bool = True
    ) -> None:
        super().__init__(source, account)
        self.quarantine: _Quarantine | None = None
        self.caching = self._pooling = switch("DEVMEM_POOL", True) and pooling and source.may_reuse
        self._strategy = strategy
        self.set_limit(limit)
        ledger.add_pool(self)

    def set_limit(self, limit: int) -> None:
        self.limit, self.has_limit = limit, limit < self.account.capacity
        self._strategy.configure(self)

    def after_free(self, free_list: QueueFreeList) -> None:
        if not free_list.reusable:
            free_list.mark()
        if not self.caching:
            self._give_back(self.idle_segments())

    # Growing.

    def refill(self, allocation: Allocation, error: type[OutOfMemoryError]) -> None:
        self.check_open()
        nbytes, largest = allocation.nbytes, self.account.capacity
        try:
            if nbytes <= min(self.limit, largest, self.account.cap) and self._find_memory(allocation):
                return
        except TooLargeError:  # Only the driver knows. NVIDIA's OpenCL gives more than it says that it will.
            largest = self.source.info.max_alloc_bytes
        over_limit = self._is_over_limit(nbytes)
        if not over_limit and nbytes > self.account.room_under_cap():
            limit: Limit | None = self.account.run_limit()
            message = explain_cap(self.account, nbytes)
        else:
            limit = limit_of(self) if over_limit else None
            message = explain_shortage(
                self, self.account, self.source, nbytes, largest, over_limit=over_limit
            )
        ledger.note_failure(self.account, nbytes, limit)
        raise error(message)

    def _find_memory(self, allocation: Allocation) -> bool:
        with suppress(CaptureError):  # The block that would serve is on a stream that is capturing.
            if self._reuse(allocation):
                return True
        if self._grow(allocation, pressed=False):
            return True
        for relieve in (self._wait_for_device, self._empty_caches, self._collect_garbage):
            relieve(allocation)
            if self._grow(allocation, pressed=True):
                return True
        return False

    def _reuse(self, allocation: Allocation) -> bool:
        """Steps 1 and 2."""
        releases.release_ended()
        own, size = queue_uses.queues_of(allocation), self._block_size(allocation)
        self._poll(own)
        if self.take(allocation):
            return True
        if own is None or not self._pooling:
            return False
        grown = self.reserved + self._strategy.segment_size(self, size)
        # A request with guards is on the sanitizer's queue. The host waits for that one, so it could hang if
        # that queue waited for the program's work.
        should_wait = grown > self._backlog(size) and not allocation.front
        may_hang = should_wait and self.source.may_be_waiting_for_the_program()
        if self.keeps_whole and should_wait and not may_hang and self.take_busy(allocation):
            return self._follow_old_owner(allocation)
        if (source := self.find_waiting(size, own)) is None:
            return False
        mark = source.mark()
        # With `used_on`, the program has asked devmem to order those queues.
        if should_wait and (source.others or not may_hang):
            for fence in mark.fences:
                own.queue.wait(fence.event())
            return self.take_behind(allocation, source, mark.stamp) and self._follow_old_owner(allocation)
        # The fence may be only just made. A short wait for it is better than giving segments back.
        delay = mark.made_at + _FENCE_DELAY - time.monotonic()
        if grown > self.ceiling(size) and delay > 0 and all_done(mark.fences, delay):
            self.advance(source, mark.stamp)
            return self.take(allocation)
        return False

    def _follow_old_owner(self, allocation: Allocation) -> bool:
        """Its block may still be busy. Any code at all may use it on its own queue, so that queue waits."""
        if (own := queue_uses.queues_of(allocation)) is not None:
            self.follow_seen_work(allocation, own.queue)
        return True

    def _grow(self, allocation: Allocation, *, pressed: bool) -> bool:
        """Step 3. When `pressed`, every idle segment goes back, and the new one has no spare room."""
        size, alignment = self._block_size(allocation), self.source.alignment
        with self.account.growing:
            self.check_open()
            if self.take(allocation) or (self._pooling and self._make_room(allocation, size, pressed)):
                return True
            # A loop that runs ahead of the device must not pile up segments that it has given back.
            if sum(each.size for each in self.account.pending_frees.outstanding()) > self._backlog(size):
                self.wait_for_frees()
            room = self._room()
            wanted = size if pressed else self._strategy.segment_size(self, size)
            # Under a tight limit, take no more than half of what is left unless the request needs it.
            wanted = max(size, min(wanted, room // 2 // alignment * alignment))
            if not self._pooling or wanted > min(room, self.source.info.max_alloc_bytes):
                size = wanted = allocation.extent  # Without the rounding, it may just fit.
            segment = self._fetch(wanted, size) if wanted <= room else None
            if segment is not None and self.take_new(allocation, segment):
                return True
            del segment  # The pool closed meanwhile, or its limit was lowered.
            self.check_open()
            return self._strategy.take_any(self, allocation) and self._follow_old_owner(allocation)

    def _make_room(self, allocation: Allocation, size: int, pressed: bool) -> bool:
        """Serve the allocation from the cache if that is better than growing, or else give back spares."""
        spare = self._strategy.make_room(self, allocation, size, self._room(), pressed)
        self._give_back(spare or [])
        return spare is None

    def _fetch(self, nbytes: int, unit: int) -> Segment | None:
        try:
            memory = self.source.allocate(nbytes)
        except Exception:
            self.check_open()  # The context was closed under this call.
            raise
        return None if memory is None else self._strategy.new_segment(memory, nbytes, unit)

    def _block_size(self, allocation: Allocation) -> int:
        return allocation.extent + -allocation.extent % self.source.alignment

    def _backlog(self, size: int) -> int:
        return max(_BACKLOG * max(self.peak, self.in_use + size), _MIN_BACKLOG)

    def _room(self) -> int:
        leaving = self.account.pending_frees.outstanding()
        ours_leaving = sum(each.size for each in leaving if each.pool is self)
        return min(
            self.limit + self.allowance - self.reserved - ours_leaving,
            self.account.capacity - self.account.reserved - sum(each.size for each in leaving),
            self.account.room_under_cap(),
        )

    # Running out.

    def _wait_for_device(self, allocation: Allocation) -> None:
        own = queue_uses.queues_of(allocation)
        releases.hurry_all()
        self._empty_quarantine()
        fences = [fence for each in self.account.pending_frees.outstanding() for fence in each.fences]
        fences += [fence for each in self._poll(own, -1) for fence in each.mark().fences]
        for fence in fences:
            with suppress(CaptureError):
                fence.event().synchronize()
        self._poll(own, -1)

    def _empty_caches(self, allocation: Allocation, *, thorough: bool = False) -> None:
        self.drop_idle()
        if not self._is_over_limit(self._block_size(allocation)):
            for pool in caching_pools(self.account):
                pool.drop_idle()
            self.source.trim_library(thorough=thorough)
        self._wait_for_device(allocation)

    def _collect_garbage(self, allocation: Allocation) -> None:
        gc.collect()
        self._empty_caches(allocation, thorough=True)

    def _is_over_limit(self, size: int) -> bool:
        """Whether the pool's own limit is what refuses a request, so that others' memory does not matter."""
        return self.has_limit and self.reserved + size > self.limit + self.allowance

    # Giving back.

    def drop_idle(self) -> None:
        """Give back every idle segment, and judge growth afresh from here."""
        self._empty_quarantine()
        self._give_back(self.idle_segments())
        self.peak = self.in_use - self.surplus
        self._strategy.reset()
        self._release_queues()

    def _empty_quarantine(self) -> None:
        if self.quarantine is not None:
            self.quarantine.empty()

    def _release_queues(self) -> None:
        """Let go of every queue that no open buffer and no unfinished work still needs."""
        for own in self.known_free_lists():
            self.forget_queue(own)
        all_done([fence for each in self._poll(None, -1) for fence in each.mark().fences], _FENCE_DELAY)
        self._poll(None, -1)
        # Reading the lists makes the pool drop those that are empty now.
        self.reusable_free_lists()
        self.pending_free_lists()

    def _give_back(self, segments: list[Segment]) -> None:
        for segment in segments:
            waits_for: list[QueueFreeList] = []
            try:
                if self.remove_segment(segment, waits_for):
                    self._free_behind(segment, waits_for)
            except BaseException:
                # After Ctrl-C, a segment that has left the pool must still wait for its work.
                if waits_for and segment.memory is not None:
                    self._free_behind(segment, waits_for)
                raise

    def _free_behind(self, segment: Segment, waits_for: list[QueueFreeList]) -> None:
        fences = [fence for each in dict.fromkeys(waits_for) for fence in each.mark().fences]
        fences += self.source.work_on(segment.memory)
        self.account.pending_frees.add(PendingFree(self, self.source, segment, fences))

    def wait_for_frees(self) -> None:
        self.account.pending_frees.outstanding(_PATIENCE)

    def stop_caching(self) -> None:
        """Give back each segment as soon as it is idle."""
        if not ledger.forked:
            self.caching = False
            self.drop_idle()

    def is_winding_down(self) -> bool:
        """Whether it was closed or dropped, so that nobody will ask it to give memory back."""
        return self.closed or (self._pooling and not self.caching)

    def close(self) -> None:
        """Close every buffer, and give back each segment now or when its last handle goes."""
        if ledger.forked:
            return
        self.refuse_requests()
        site = ledger.sites.caller()
        for allocation in self.allocations():
            allocation.close(site)
        self.stop_caching()


def caching_pools(account: Account | None = None) -> list[CachingPool]:
    return [pool for pool in ledger.pools(account) if isinstance(pool, CachingPool)]


def trim_pools(pools: Iterable[CachingPool]) -> int:
    """Give back what these pools cache, and wait briefly for the driver. Returns the device bytes."""
    ledger.check_fork()
    before = {pool: pool.reserved for pool in pools}
    releases.release_ended()
    for pool in before:
        for allocation in pool.allocations():
            pool.forget_finished_work(allocation)
        pool.drop_idle()
    for account in ledger.all_accounts():
        account.pending_frees.outstanding(_PATIENCE)
    return max(sum(was - pool.reserved for pool, was in before.items() if not pool.account.on_host), 0)

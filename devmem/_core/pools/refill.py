"""What a pool does when no cached block fits: when to grow, what to give back, and how to run out.

The native block pool serves a request from the blocks that its queue can use at once. When nothing fits,
this tries these in turn:

1. **Blocks that other queues are done with.** It puts a fence on each of those queues, and takes back the
   blocks whose fences have passed.
2. **Blocks that other queues still use,** once the pool holds three times its peak use. The new owner's work
   is made to wait for theirs. This stops a loop that runs ahead of the device from growing without end. It is
   not done while that work may be waiting for the program itself, behind an OpenCL user event.
3. **What its strategy chooses:** a part of a segment, or a new segment after giving others back. See
   `splitting.py` and `whole.py`.

If the limit or the driver refuses the new segment, any free block will do, wherever it lies. Failing that,
the pool waits for the device, then empties every cache on it, then runs the cycle collector. It tries again
after each of those steps, and only then raises.

A pool that spills does so as soon as its buffers alone leave no room under its limit. If the device is full,
the caches are emptied first, and then any pool there that spills makes room, whichever pool asks.
"""

from __future__ import annotations

import gc
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ..._native.allocation import State
from ..backend import TooLargeError
from ..errors import CaptureError
from ..ledger import ledger
from ..ordering import free_lists, queue_uses, releases
from ..ordering.queues import all_done
from . import spilling, trimming
from .host_room import HostShortError
from .out_of_memory import explain_run_limit, explain_shortage, limit_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._native.allocation import Allocation
    from ..._native.block_pool import Segment
    from ..errors import OutOfMemoryError
    from ..ledger import Limit
    from .policy import CachingPool

_BACKLOG, _MIN_BACKLOG = 3, 64 << 20


class Refill:
    """One request that has missed the cache."""

    def __init__(self, pool: CachingPool, allocation: Allocation) -> None:
        self._pool, self._allocation = pool, allocation
        self._account, self._strategy = pool.policy.account, pool.policy.strategy
        self._size = allocation.extent + -allocation.extent % pool.source.alignment  # Of its block.
        self._host_shortage = ""  # Why it could spill no more, if that is so.

    def run(self, error: type[OutOfMemoryError]) -> None:
        """Serve it, or raise `error`."""
        pool, account = self._pool, self._account
        trimming.check_open(pool)
        nbytes, largest = self._allocation.nbytes, account.capacity
        try:
            if nbytes <= min(pool.limit, largest, account.run_limit) and self._find_memory():
                return
        except TooLargeError:  # Only the driver knows. NVIDIA's OpenCL gives more than it says that it will.
            largest = pool.source.info.max_alloc_bytes
        over_limit = self._is_over_limit(self._allocation.extent)
        if not over_limit and self._allocation.extent > account.room_under_run_limit():
            limit: Limit | None = account.describe_run_limit()
            message = explain_run_limit(account, nbytes, self._host_shortage)
        else:
            limit = limit_of(pool) if over_limit else None
            message = explain_shortage(pool, nbytes, largest, self._host_shortage, over_limit=over_limit)
        ledger.note_failure(account, nbytes, limit)
        raise error(message)

    def _find_memory(self) -> bool:
        with suppress(CaptureError):  # The block that would serve is on a stream that is capturing.
            if self._reuse():
                return True
        if self._spill_past_stuck_work() or self._spill(self._spill_for_limit) or self._grow(pressed=False):
            return True
        for relieve, spill_some in [
            (self._wait_for_device, self._spill_for_limit),
            (self._empty_caches, self._spill_anything),
            (self._collect_garbage, self._spill_anything),
        ]:
            relieve()
            if self._grow(pressed=True) or self._spill(spill_some):
                return True
        return False

    def _reuse(self) -> bool:
        """Steps 1 and 2."""
        pool, allocation, size = self._pool, self._allocation, self._size
        releases.catch_up()
        own = queue_uses.queues_of(allocation)
        free_lists.poll(pool, own)
        if pool.take(allocation):
            return True
        if own is None or not pool.policy.pooling:
            return False
        grown = pool.reserved + self._strategy.segment_size(pool, size)
        # A request with guards is on the sanitizer's queue. The host waits for that one, so it could hang if
        # that queue waited for the program's work.
        should_wait = grown > self._backlog() and not allocation.front
        may_hang = should_wait and pool.source.may_be_waiting_for_the_program()
        if pool.keeps_whole and should_wait and not may_hang and pool.take_busy(allocation):
            return self._follow_old_owner()
        if (source := pool.find_waiting(size, own)) is None:
            return False
        mark = source.mark()
        # With `used_on`, the program has asked devmem to order those queues.
        if should_wait and (source.others or not may_hang):
            for fence in mark.fences:
                own.queue.wait(fence.event())
            return pool.take_behind(allocation, source, mark.stamp) and self._follow_old_owner()
        # The fence may be only just made. A short wait for it is better than giving segments back.
        delay = mark.made_at + trimming.FENCE_DELAY - time.monotonic()
        if grown > pool.ceiling(size) and delay > 0 and all_done(mark.fences, delay):
            pool.advance(source, mark.stamp)
            return pool.take(allocation)
        return False

    def _follow_old_owner(self) -> bool:
        """Its block may still be busy. Any code at all may use it on its own queue, so that queue waits."""
        if (own := queue_uses.queues_of(self._allocation)) is not None:
            queue_uses.follow_seen_work(self._allocation, own.queue)
        return True

    def _grow(self, *, pressed: bool, may_wait: bool = True) -> bool:
        """Step 3. When `pressed`, every idle segment goes back, and the new one has no spare room."""
        pool, allocation, size = self._pool, self._allocation, self._size
        alignment, pooling = pool.source.alignment, pool.policy.pooling
        with self._account.growing:
            trimming.check_open(pool)
            if pool.take(allocation) or (pooling and self._make_room(pressed)):
                return True
            # A loop that runs ahead of the device must not pile up segments that it has given back.
            if sum(each.size for each in trimming.leaving(self._account)) > self._backlog():
                trimming.wait_for_driver(self._account)
            room = self._room()
            wanted = size if pressed else self._strategy.segment_size(pool, size)
            # Under a tight limit, take no more than half of what is left unless the request needs it.
            wanted = max(size, min(wanted, room // 2 // alignment * alignment))
            if not pooling or wanted > min(room, pool.source.info.max_alloc_bytes):
                size = wanted = allocation.extent  # Without the rounding, it may just fit.
            segment = self._fetch(wanted, size) if wanted <= room else None
            if segment is not None and pool.take_new(allocation, segment):
                return True
            del segment  # The pool closed meanwhile, or its limit was lowered.
            trimming.check_open(pool)
            return may_wait and self._strategy.take_any(pool, allocation) and self._follow_old_owner()

    def _make_room(self, pressed: bool) -> bool:
        """Serve the allocation from the cache if that is better than growing, or else give back spares."""
        spare = self._strategy.make_room(self._pool, self._allocation, self._size, self._room(), pressed)
        trimming.give_back(self._pool, spare or [])
        return spare is None

    def _fetch(self, nbytes: int, unit: int) -> Segment | None:
        try:
            memory = self._pool.source.allocate(nbytes)
        except Exception:
            trimming.check_open(self._pool)  # The context was closed under this call.
            raise
        return None if memory is None else self._strategy.new_segment(memory, nbytes, unit)

    def _backlog(self) -> int:
        return max(_BACKLOG * max(self._pool.peak, self._pool.in_use + self._size), _MIN_BACKLOG)

    def _room(self) -> int:
        pool, account = self._pool, self._account
        leaving = trimming.leaving(account)
        ours_leaving = sum(each.size for each in leaving if each.pool is pool)
        return min(
            pool.limit + pool.allowance - pool.reserved - ours_leaving,
            account.capacity - account.reserved - sum(each.size for each in leaving),
            account.room_under_run_limit(),
        )

    # Running out.

    def _wait_for_device(self) -> None:
        own = queue_uses.queues_of(self._allocation)
        releases.hurry_all()
        trimming.empty_quarantine(self._pool)
        fences = [fence for each in trimming.leaving(self._account) for fence in each.fences]
        for fence in fences + free_lists.fences_of(free_lists.poll(self._pool, own, thorough=True)):
            with suppress(CaptureError):
                fence.event().synchronize()
        free_lists.poll(self._pool, own, thorough=True)

    def _empty_caches(self, *, thorough: bool = False) -> None:
        trimming.drop_idle(self._pool)
        if not self._is_over_limit(self._size):
            for pool in ledger.pools(self._account):
                trimming.drop_idle(pool)
            self._pool.source.trim_library(thorough=thorough)
        self._wait_for_device()

    def _collect_garbage(self) -> None:
        gc.collect()
        self._empty_caches(thorough=True)

    def _spill(self, spill_some: Callable[[], int]) -> bool:
        """Try to serve the request after each `spill_some()`, for as long as that frees any bytes."""
        if not self._account.may_spill:
            return False
        with self._account.growing:
            self._host_shortage = ""
            try:
                while spill_some():
                    if self._grow(pressed=False):
                        return True
                    self._wait_for_device()
                    if self._grow(pressed=True):
                        return True
            except HostShortError as error:
                self._host_shortage = str(error)
        return False

    def _spill_past_stuck_work(self) -> bool:
        """While a user event is open, a wait for a closed buffer's work could hang, so it spills instead."""
        if not (self._pool.spills and self._pool.source.may_be_waiting_for_the_program()):
            return False
        with self._account.growing, suppress(HostShortError):
            while not self._grow(pressed=False, may_wait=False):
                if not self._spill_own(1):
                    return False
            return True
        return False

    def _excess(self) -> int:
        """By how much the request and the pool's blocks that are in use pass its limit."""
        pool = self._pool
        return pool.in_use + self._allocation.extent - pool.limit - pool.allowance

    def _spill_for_limit(self) -> int:
        """It spills nothing in vain, nor while the sanitizer has closed buffers to give up."""
        excess = self._excess()
        is_enough = 0 < excess <= self._pool.movable_bytes and not self._pool.quarantined
        return self._spill_own(excess) if is_enough else 0

    def _spill_anything(self) -> int:
        """Also for what the books do not show: a driver that is full, or free blocks that are too small."""
        if (excess := self._excess()) > self._pool.movable_bytes:
            return 0
        if self._is_over_limit(self._size):
            return self._spill_own(max(excess, 1))
        return self._spill_own(self._size) or spilling.give_way(self._account, self._size)

    def _spill_own(self, nbytes: int) -> int:
        is_exchange = self._allocation.first_state is State.RETURNING
        return spilling.spill(self._pool, nbytes, is_exchange=is_exchange)

    def _is_over_limit(self, size: int) -> bool:
        """Whether the pool's own limit is what refuses a request, so that others' memory does not matter."""
        pool = self._pool
        return pool.has_limit and pool.reserved + size > pool.limit + pool.allowance

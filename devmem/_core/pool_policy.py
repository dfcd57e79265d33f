"""What a pool does when no cached block fits: when to grow, what to give back, and how to run out.

The native block pool serves a request from the blocks that its queue can use at once. Requests under
256 KiB share small segments. Larger ones have large segments, so that a small buffer never keeps a large
segment from going back to the driver. When nothing fits, `CachingPool.refill` tries these in turn:

1. **Blocks that other queues are done with.** It puts a fence on each of those queues, and takes back the
   blocks whose fences have passed.
2. **Blocks that other queues still use,** once the pool holds three times its peak use. The asking queue is
   made to wait for them. This stops a loop that runs ahead of the device from growing without end.
3. **A part of a larger idle segment.** A segment goes back to the driver only when all of it is free, so one
   long-lived buffer can pin a large segment. Splitting is therefore limited. A request splits a segment that
   was fetched for up to twice its size. That rises to five times if the segment is in use anyway, and to
   eight while the pool has not yet outgrown any segment. It never pins more than an eighth of the limit.
4. **A new segment.** It has room for more requests of the same size, if that adds little to the pool.
   On CUDA it takes whole pages of the driver's, unless there is a limit.
   If that would take the pool above its *ceiling*, 1.15 times its peak use, idle segments go back first,
   smallest first. A segment that went back once and was needed again is *recurring*. It is split or kept, and
   not given back a second time, so that a loop does not fetch it on every turn.

If the limit or the driver refuses the new segment, any free block will do, wherever it lies. Failing that,
the pool waits for the device, then empties every cache on it, then runs the cycle collector. It tries again
after each of those steps, and only then raises.
"""

from __future__ import annotations

import gc
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from .._native.block_pool import Segment
from . import holds, ordering, sizes
from .backend import TooLargeError
from .errors import CaptureError
from .ledger import ledger
from .pending_frees import PendingFree
from .queued_pool import QueuedPool
from .queues import all_done
from .settings import switch
from .shortage import explain_cap, explain_shortage

if TYPE_CHECKING:
    from collections.abc import Iterable

    from .._native.allocation import Allocation
    from .backend import MemorySource
    from .errors import OutOfMemoryError
    from .free_lists import QueueFreeList
    from .ledger import Account

_SMALL = 256 << 10
_MIN_SEGMENT, _MAX_SMALL_SEGMENT = 256 << 10, 2 << 20
_BACKLOG, _MIN_BACKLOG = 3, 64 << 20
_IDLE_SPLIT_RATIO, _BUSY_SPLIT_RATIO, _EARLY_SPLIT_RATIO = 2, 5, 8
_PINNED_SHARE = 8
_PAGED_SHARE = 8
_SLACK = 1.15
_ALIKE = 1.2  # A segment up to this much larger than one that was given back counts as that one's return.
_PATIENCE = 1.0  # Seconds to wait for a free. The work may wait on an event that only this thread can set.
_FENCE_DELAY = 0.001  # Seconds that a fence may take to pass on a queue that is idle.


class _Quarantine(Protocol):
    """The sanitizer's hold on a pool's freed blocks."""

    def inspect(self, allocation: Allocation) -> None: ...

    def inspect_all(self) -> None: ...

    def empty(self) -> None: ...


class CachingPool(QueuedPool):
    def __init__(self, source: MemorySource, account: Account, limit: int, *, pooling: bool = True) -> None:
        super().__init__(source, account)
        self.quarantine: _Quarantine | None = None
        self.small_size, self.idle_ratio, self.busy_ratio = _SMALL, _IDLE_SPLIT_RATIO, _BUSY_SPLIT_RATIO
        self.slack, self.headroom = _SLACK, 2 * _MIN_SEGMENT
        self.caching = self._pooling = switch("DEVMEM_POOL", True) and pooling
        self._returned: deque[int] = deque(maxlen=64)  # The sizes of the last segments that went back.
        self._smallest_large_unit = sizes.MAX_BYTES
        self.set_limit(limit)
        ledger.add_pool(self)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.max_surplus = min(limit, self.account.capacity) // _PINNED_SHARE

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
            message = explain_cap(self.account, nbytes)
        else:
            message = explain_shortage(
                self, self.account, self.source, nbytes, largest, over_limit=over_limit
            )
        ledger.note_failure(self.account, nbytes, message)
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
        holds.release_ended(wait=False)
        own, size = ordering.queues_of(allocation), self._block_size(allocation)
        self._poll(own)
        if self.take(allocation):
            return True
        source = self.find_waiting(size) if self._pooling else None
        if source is None or own is None:
            return False
        mark, grown = source.mark(), self.reserved + self._segment_size(size)
        # A request with guards is on the sanitizer's queue. The host waits for that one, so it could hang if
        # that queue waited for the program's work.
        if grown > self._backlog(size) and not allocation.front:
            for fence in mark.fences:
                own.queue.wait(fence.event())
            return self.take_behind(allocation, source, mark.stamp)
        # The fence may be only just made. A short wait for it is better than giving segments back.
        delay = mark.made_at + _FENCE_DELAY - time.monotonic()
        if grown > self.ceiling(size) and delay > 0 and all_done(mark.fences, delay):
            self.advance(source, mark.stamp)
            return self.take(allocation)
        return False

    def _grow(self, allocation: Allocation, *, pressed: bool) -> bool:
        """Steps 3 and 4. When `pressed`, every idle segment goes back, and the new one has no spare room."""
        size, alignment = self._block_size(allocation), self.source.alignment
        with self.account.growing:
            self.check_open()
            if self.take(allocation) or (self._pooling and self._make_room(allocation, size, pressed)):
                return True
            # A loop that runs ahead of the device must not pile up segments that it has given back.
            if sum(each.size for each in self.account.pending_frees.outstanding()) > self._backlog(size):
                self.wait_for_frees()
            room = self._room()
            wanted = size if pressed else self._segment_size(size)
            # Under a tight limit, take no more than half of what is left unless the request needs it.
            wanted = max(size, min(wanted, room // 2 // alignment * alignment))
            if not self._pooling or wanted > min(room, self.source.info.max_alloc_bytes):
                size = wanted = allocation.extent  # Without the rounding, it may just fit.
            segment = self._fetch(wanted, size) if wanted <= room else None
            if segment is not None and self.take_new(allocation, segment):
                return True
            del segment  # The pool closed meanwhile, or its limit was lowered.
            self.check_open()
            return self.take_anywhere(allocation)

    def _make_room(self, allocation: Allocation, size: int, pressed: bool) -> bool:
        """Serve the allocation by splitting if that is better than growing, or else give back spares."""
        is_large, max_unit = size >= _SMALL, size + self.max_surplus
        # Until the pool has outgrown a segment, nothing says that it will need its large ones whole.
        may_split = is_large and not self._returned and self._smallest_large_unit >= size
        if may_split and self.take_splitting(allocation, min(size * _EARLY_SPLIT_RATIO, max_unit), False):
            return True
        has_room = size <= self._room()
        excess = max(self.reserved + self._segment_size(size) - self.ceiling(size), size - self._room())
        if pressed:
            spare = self.idle_segments()
        else:
            spare = self.idle_segments(excess, ordering.queues_of(allocation)) if excess > 0 else []
        # Giving up segments that are too small costs little. Giving up a recurring one makes a loop thrash.
        may_split = is_large and sum(each.size for each in spare if each.size < size) < excess
        if may_split and self.take_splitting(allocation, max_unit if has_room else sizes.MAX_BYTES, True):
            return True
        if has_room and not pressed:
            spare = [each for each in spare if not each.recurring or each.size < size]
        self._returned.extend(each.size for each in spare)
        self._give_back(spare)
        return False

    def _fetch(self, nbytes: int, unit: int) -> Segment | None:
        try:
            memory = self.source.allocate(nbytes)
        except Exception:
            self.check_open()  # The context was closed under this call.
            raise
        if memory is None:
            return None
        if unit < _SMALL:
            return Segment(memory, nbytes, unit)
        self._smallest_large_unit = min(self._smallest_large_unit, unit)
        return Segment(memory, nbytes, unit, any(nbytes <= each * _ALIKE for each in list(self._returned)))

    def _block_size(self, allocation: Allocation) -> int:
        return allocation.extent + -allocation.extent % self.source.alignment

    def _segment_size(self, size: int) -> int:
        if size < _SMALL:
            wanted = min(max(self.peak // 16, _MIN_SEGMENT, 2 * size), _MAX_SMALL_SEGMENT)
        else:
            wanted = min(self.peak // 32, 8 * size)
        nbytes = max(min(wanted, self.source.info.max_alloc_bytes) // size, 1) * size
        return self._fill_pages(nbytes, size)

    def _fill_pages(self, nbytes: int, size: int) -> int:
        """Take all of the driver's last page, which nobody else could use."""
        # The extra bytes count against a limit and the device's size, and could make a later request fail.
        # So a pool with a limit does without them, and so does a segment that is much of the device.
        if min(self.limit, self.account.cap) < self.account.capacity or nbytes > self.max_surplus:
            return nbytes
        # In a pool that is large enough, room for more blocks of this size may leave less of the page empty.
        in_pages = self.source.in_pages
        roomier = range(nbytes, min(self.peak // _PAGED_SHARE, 8 * size) + 1, size)
        return in_pages(next((each for each in roomier if in_pages(each) <= _SLACK * each), nbytes))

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
        own = ordering.queues_of(allocation)
        holds.hurry_all()
        self._empty_quarantine()
        fences = [fence for each in self.account.pending_frees.outstanding() for fence in each.fences]
        fences += [fence for each in self._poll(own, -1) for fence in each.mark().fences]
        for fence in fences:
            with suppress(CaptureError):
                fence.event().synchronize()
        self._poll(own, -1)

    def _empty_caches(self, allocation: Allocation) -> None:
        self.drop_idle()
        if not self._is_over_limit(self._block_size(allocation)):
            for pool in caching_pools(self.account):
                pool.drop_idle()
            self.source.trim_library()
        self._wait_for_device(allocation)

    def _collect_garbage(self, allocation: Allocation) -> None:
        gc.collect()
        self._empty_caches(allocation)

    def _is_over_limit(self, size: int) -> bool:
        """Whether the pool's own limit is what refuses a request, so that others' memory does not matter."""
        return self.limit < self.account.capacity and self.reserved + size > self.limit + self.allowance

    # Giving back.

    def drop_idle(self) -> None:
        """Give back every idle segment, and judge growth afresh from here."""
        self._empty_quarantine()
        self._give_back(self.idle_segments())
        self.peak, self._smallest_large_unit = self.in_use, sizes.MAX_BYTES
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
    holds.release_ended(wait=True)
    for pool in before:
        for allocation in pool.allocations():
            ordering.drop_finished_queues(allocation)
        pool.drop_idle()
    for account in ledger.all_accounts():
        account.pending_frees.outstanding(_PATIENCE)
    return max(sum(was - pool.reserved for pool, was in before.items() if not pool.account.on_host), 0)

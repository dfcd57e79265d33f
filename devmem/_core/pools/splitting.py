"""Caches large segments, and cuts blocks from them. CUDA and pinned memory use this.

Requests under 256 KiB share small segments. Larger ones have large segments, so that a small buffer never
keeps a large segment from going back to the driver. When no free block fits, the pool takes one of these:

- **A part of a larger idle segment.** A segment goes back to the driver only when all of it is free, so one
  long-lived buffer can keep a large segment. Splitting is therefore limited. A request splits a segment that
  was fetched for up to twice its size. That rises to five times if the segment is in use anyway, and to
  eight while the pool has not yet outgrown any segment. The rest is never over an eighth of the limit.
- **A new segment.** It has room for more requests of the same size, if that adds little to the pool.
  On CUDA it takes whole pages of the driver's, unless there is a limit.
  If that would take the pool above its *ceiling*, 1.15 times its peak use, idle segments go back first,
  smallest first. A segment that went back once and was needed again is *recurring*. It is split or kept, and
  not given back a second time, so that a loop does not fetch it on every turn.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from ..._native.block_pool import Segment
from .. import sizes
from ..ordering import queue_uses
from .strategy import Strategy

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from .policy import CachingPool

_SMALL = 256 << 10
_MIN_SEGMENT, _MAX_SMALL_SEGMENT = 256 << 10, 2 << 20
_IDLE_SPLIT_RATIO, _BUSY_SPLIT_RATIO, _EARLY_SPLIT_RATIO = 2, 5, 8
_SURPLUS_SHARE = 8
_PAGED_SHARE = 8
_SMALL_SEGMENT_SHARE = 32
_SLACK, _UNSPLIT_SLACK = 1.15, 1.5
_ALIKE = 1.2  # A segment up to this much larger than one that was given back counts as that one's return.


class Splitting(Strategy):
    def __init__(self) -> None:
        self._returned: deque[int] = deque(maxlen=64)  # The sizes of the last segments that went back.
        self._smallest_large_unit = sizes.MAX_BYTES

    def configure(self, pool: CachingPool) -> None:
        pool.small_size, pool.idle_ratio, pool.busy_ratio = _SMALL, _IDLE_SPLIT_RATIO, _BUSY_SPLIT_RATIO
        pool.slack, pool.headroom = _SLACK, 2 * _MIN_SEGMENT
        pool.max_surplus = min(pool.limit, pool.policy.account.capacity) // _SURPLUS_SHARE

    def reset(self) -> None:
        self._smallest_large_unit = sizes.MAX_BYTES

    def make_room(
        self, pool: CachingPool, allocation: Allocation, size: int, room: int, pressed: bool
    ) -> list[Segment] | None:
        is_large, max_unit = size >= _SMALL, size + pool.max_surplus
        # Until the pool has outgrown a segment, nothing says that it will need its large ones whole.
        may_split = is_large and not self._returned and self._smallest_large_unit >= size
        if may_split and pool.take_splitting(allocation, min(size * _EARLY_SPLIT_RATIO, max_unit), False):
            return None
        has_room = size <= room
        excess = max(pool.reserved + self.segment_size(pool, size) - pool.ceiling(size), size - room)
        if pressed:
            spare = pool.idle_segments()
        else:
            spare = pool.idle_segments(excess, queue_uses.queues_of(allocation)) if excess > 0 else []
        # Giving up segments that are too small costs little. Giving up a recurring one makes a loop thrash.
        may_split = is_large and sum(each.size for each in spare if each.size < size) < excess
        if may_split and pool.take_splitting(allocation, max_unit if has_room else sizes.MAX_BYTES, True):
            return None
        if has_room and not pressed:
            spare = [each for each in spare if not each.recurring or each.size < size]
        self._returned.extend(each.size for each in spare)
        return spare

    def take_any(self, pool: CachingPool, allocation: Allocation) -> bool:
        return pool.take_anywhere(allocation)

    def new_segment(self, memory: Any, nbytes: int, size: int) -> Segment:
        if size < _SMALL:
            return Segment(memory, nbytes, size)
        self._smallest_large_unit = min(self._smallest_large_unit, size)
        return Segment(memory, nbytes, size, any(nbytes <= each * _ALIKE for each in list(self._returned)))

    def segment_size(self, pool: CachingPool, size: int) -> int:
        if size < _SMALL:
            wanted = min(max(pool.peak // 16, _MIN_SEGMENT, 2 * size), _MAX_SMALL_SEGMENT)
        else:
            wanted = min(pool.peak // 32, 8 * size)
        nbytes = max(min(wanted, pool.source.info.max_alloc_bytes) // size, 1) * size
        return _fill_pages(pool, nbytes, size)


class BarelySplitting(Splitting):
    """For a pool that spills. A large block serves only its own size, and under a limit is a whole segment.

    Such a pool is always full, and must find room for any size. If it cut a buffer from a larger segment,
    then an array of that buffer would keep the whole segment, however much else was spilled.
    """

    def configure(self, pool: CachingPool) -> None:
        super().configure(pool)
        pool.idle_ratio, pool.busy_ratio, pool.slack = 1, 1, _UNSPLIT_SLACK
        pool.small_size = min(_SMALL, _largest_shared_segment(pool) // 4)

    def make_room(
        self, pool: CachingPool, allocation: Allocation, size: int, room: int, pressed: bool
    ) -> list[Segment]:
        if pressed:
            return pool.idle_segments()
        excess = max(pool.reserved + self.segment_size(pool, size) - pool.ceiling(size), size - room)
        return pool.idle_segments(excess, queue_uses.queues_of(allocation)) if excess > 0 else []

    def take_any(self, pool: CachingPool, allocation: Allocation) -> bool:
        return pool.take(allocation)

    def segment_size(self, pool: CachingPool, size: int) -> int:
        usual = super().segment_size(pool, size)
        if not pool.policy.is_limited:
            return usual
        shared = min(usual, _largest_shared_segment(pool)) if size < pool.small_size else 0
        return max(shared // size, 1) * size


def _largest_shared_segment(pool: CachingPool) -> int:
    return min(pool.limit, pool.policy.account.run_limit) // _SMALL_SEGMENT_SHARE


def _fill_pages(pool: CachingPool, nbytes: int, size: int) -> int:
    """Take all of the driver's last page, which nobody else could use."""
    # The extra bytes count against a limit and the device's size, and could make a later request fail.
    # So a pool with a limit does without them, and so does a segment that is much of the device.
    if pool.policy.is_limited or nbytes > pool.max_surplus:
        return nbytes
    # In a pool that is large enough, room for more blocks of this size may leave less of the page empty.
    in_pages = pool.source.in_pages
    roomier = range(nbytes, min(pool.peak // _PAGED_SHARE, 8 * size) + 1, size)
    return in_pages(next((each for each in roomier if in_pages(each) <= _SLACK * each), nbytes))

"""Caches whole buffers. OpenCL uses this, because some drivers crash or copy wrongly with sub-buffers.

A cached buffer serves a request of down to half its size. When none fits, the pool fetches a new one. If that
would take it above its *ceiling*, 1.5 times its peak use, the buffers that have been idle longest go back
first. Once that has happened the program's sizes are known to vary, and new buffers are rounded up by at most
an eighth, so that they fit more requests.

The bytes that a buffer has beyond its request can serve no other. So under a limit there are none, and
whatever fits the limit as plain buffers fits the pool. Otherwise they stay within a small share of the
device.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..ordering import queue_uses
from .strategy import Strategy

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from ..._native.block_pool import Segment
    from .policy import CachingPool

_SLACK = 1.5
_FLOOR = 16 << 20  # A pool of up to this size gives nothing back, as that would cost more than it saves.
_SURPLUS_SHARE = 32
_STEPS_LOG2 = 3  # Eight sizes for each doubling.


class WholeBuffers(Strategy):
    def __init__(self) -> None:
        self._has_outgrown = False

    def configure(self, pool: CachingPool) -> None:
        pool.keeps_whole, pool.slack = True, _SLACK
        pool.max_surplus = 0 if pool.policy.is_limited else pool.policy.account.capacity // _SURPLUS_SHARE

    def reset(self) -> None:
        self._has_outgrown = False

    def segment_size(self, pool: CachingPool, size: int) -> int:
        extra = -size % (1 << max(size.bit_length() - 1 - _STEPS_LOG2, 0))
        return size + extra if self._has_outgrown and pool.surplus + extra <= pool.max_surplus else size

    def make_room(
        self, pool: CachingPool, allocation: Allocation, size: int, room: int, pressed: bool
    ) -> list[Segment]:
        own = queue_uses.queues_of(allocation)
        if pressed or own is None:
            return pool.idle_segments()
        ceiling = max(pool.ceiling(size), _FLOOR)
        self._has_outgrown |= pool.reserved + size > ceiling
        excess = max(pool.reserved + self.segment_size(pool, size) - ceiling, size - room)
        return pool.oldest_whole_segments(excess, own) if excess > 0 else []

    def take_any(self, pool: CachingPool, allocation: Allocation) -> bool:
        # The host waits for the sanitizer's queue, so a request with guards must not wait for the program.
        return not allocation.front and pool.take_busy(allocation)

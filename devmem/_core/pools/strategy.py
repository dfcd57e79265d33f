"""What a pool asks of its way of caching, when no cached block fits a request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from ..._native.block_pool import Segment

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from .policy import CachingPool


class Strategy(ABC):
    """Each method is given the pool, as keeping it would make a cycle. `size` is a request's, aligned."""

    @abstractmethod
    def configure(self, pool: CachingPool) -> None:
        """Set the native pool's thresholds: at the start, and when the limit changes."""

    @abstractmethod
    def segment_size(self, pool: CachingPool, size: int) -> int:
        """How much to fetch from the driver for a request."""

    @abstractmethod
    def make_room(
        self, pool: CachingPool, allocation: Allocation, size: int, room: int, pressed: bool
    ) -> list[Segment] | None:
        """The idle segments to give back before the pool grows, or None if this has served the allocation.

        `room` is what the limits allow now. When `pressed`, a first try at growing has failed.
        """

    @abstractmethod
    def take_any(self, pool: CachingPool, allocation: Allocation) -> bool:
        """The pool cannot grow: serve the allocation from the cache if that is possible at all."""

    def new_segment(self, memory: Any, nbytes: int, size: int) -> Segment:
        return Segment(memory, nbytes, size)

    def reset(self) -> None:  # noqa: B027
        """The pool has been emptied, so its growth is judged afresh."""

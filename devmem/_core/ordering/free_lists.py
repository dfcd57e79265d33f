"""Ties the block pool's free lists to the queues whose work they wait for."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from ..._native.block_pool import FreeList
from .queues import Fence, Waitable, all_done

if TYPE_CHECKING:
    from ..._native.block_pool import BlockPool

_PENDING_POLLED = 16


class Mark:
    """Once these fences pass, no work is left on the blocks that joined a list up to `stamp`."""

    def __init__(self, stamp: int, fences: list[Fence]) -> None:
        self.stamp = stamp
        self.fences = fences
        self.made_at = time.monotonic()


class QueueFreeList(FreeList):
    """The blocks that were last used on `queue`, and on `others` too if there are any.

    A pool has one list for each queue. An allocation that is used on other queues as well gets a list to
    itself, whose `home` is the list that it began with. A list's queues never change.
    """

    def __init__(
        self, queue: Waitable, others: tuple[Waitable, ...] = (), home: QueueFreeList | None = None
    ) -> None:
        super().__init__(queue.in_order and not others, id(queue.handle), queue.may_capture, queue.address)
        self.queue = queue
        self.others = others
        self._home = home
        self._marks: deque[Mark] = deque()
        self._passed = 0

    def with_others(self, others: tuple[Waitable, ...]) -> QueueFreeList:
        home = self._home or self
        return QueueFreeList(self.queue, others, home) if others else home

    def new_fences(self) -> list[Fence]:
        """One on each of its queues, for the work queued so far."""
        return [Fence(each) for each in (self.queue, *self.others)]

    def mark(self) -> Mark:
        """A mark for every block that has been stamped so far."""
        stamp = self.stamp
        if stamp <= self._passed:
            return Mark(stamp, [])
        with suppress(IndexError):
            if (latest := self._marks[-1]).stamp == stamp:
                return latest
        mark = Mark(stamp, self.new_fences())
        self._marks.append(mark)
        return mark

    def passed(self) -> int:
        """The latest stamp whose mark has passed."""
        # Another thread may be removing the same marks, so each is removed by identity.
        with suppress(IndexError, ValueError):
            while all_done((oldest := self._marks[0]).fences):
                self._passed = max(self._passed, oldest.stamp)
                self._marks.remove(oldest)
        return self._passed


def poll(
    pool: BlockPool[QueueFreeList], own: QueueFreeList | None, *, thorough: bool = False
) -> list[QueueFreeList]:
    """Make ready the blocks of every list but `own` whose work is done. Returns the lists that it polled."""
    polled = [each for each in pool.reusable_free_lists() if each is not own]
    polled += pool.pending_free_lists(-1 if thorough else _PENDING_POLLED)
    for each in polled:
        pool.flush(each)
        each.mark()
        pool.advance(each, each.passed())
    return polled


def fences_of(free_lists: list[QueueFreeList]) -> list[Fence]:
    """Once these pass, no work is left on the blocks that are in the lists now."""
    return [fence for each in dict.fromkeys(free_lists) for fence in each.mark().fences]

"""Keeps memory that is in use by something whose end devmem is not told of.

A transfer in flight is such a thing, and so is a CUDA graph. Each hold is asked whether it is over whenever
the answer matters: before a pool grows, and for a trim or a snapshot. At those moments the `collectors` run
too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ..ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._native.allocation import Allocation

_FEW = 8


class Hold(ABC):
    """It keeps its memory by referring to it."""

    @abstractmethod
    def is_over(self) -> bool:
        """It never raises, and never waits for the device."""

    def hurry(self) -> None:  # noqa: B027
        """Memory is short: wait for the end, if that would free any."""

    def holder_of(self, allocation: Allocation) -> str | None:
        """How a report names it, if it keeps this allocation."""
        return None


active: dict[Hold, None] = {}
# Each brings the books up to date with what has happened outside Python, such as a C library's release.
collectors: list[Callable[[], None]] = []


def add(hold: Hold) -> None:
    active[hold] = None


def release(hold: Hold) -> bool:
    """Let go of a hold if it is over, and say whether it was."""
    is_over = hold.is_over()
    if is_over:
        active.pop(hold, None)
    return is_over


def release_some() -> None:
    """Keep finished holds from piling up. With many, it polls them only when their number doubles."""
    if len(active) <= _FEW or len(active).bit_count() == 1:
        release_ended()


def release_ended() -> None:
    """Let go of the holds that are over."""
    if not ledger.forked:
        for hold in list(active):
            release(hold)
        for collect in collectors:
            collect()


def holder_of(allocation: Allocation) -> str | None:
    return next(filter(None, (hold.holder_of(allocation) for hold in list(active))), None)


def hurry_all() -> None:
    for hold in list(active):
        hold.hurry()
    release_ended()

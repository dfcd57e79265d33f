"""Keeps memory that is in use by something whose end devmem is not told of.

A transfer in flight is one such thing, and an OpenCL host mapping is another. Each hold is asked whether
it is over whenever the answer matters: before a pool grows, and for a trim or a snapshot.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from .ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Callable

    from .._native.allocation import Keepalive

_FEW = 8
_PATIENCE = 0.005  # Seconds. An unmap is queued work, which an idle queue does well within this.


class Hold(ABC):
    """It keeps its memory by referring to it."""

    may_end_unseen = False  # Whether the program may have ended it a moment before that shows.

    @abstractmethod
    def is_over(self) -> bool:
        """It never raises, and never waits for the device."""

    def hurry(self) -> None:  # noqa: B027
        """Memory is short: wait for the end, if that would free any."""


class UntilUnused(Hold):
    may_end_unseen = True

    def __init__(self, keepalive: Keepalive, is_unused: Callable[[], bool]) -> None:
        self._keepalive = keepalive
        self._is_unused = is_unused

    def is_over(self) -> bool:
        return self._is_unused()


active: dict[Hold, None] = {}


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
        release_ended(wait=False)


def release_ended(*, wait: bool) -> None:
    """Let go of the holds that are over. With `wait`, give those that may be ending a moment."""
    deadline = time.monotonic() + _PATIENCE
    while active and not ledger.forked:
        may_end = [hold.may_end_unseen for hold in list(active) if not release(hold)]
        if not wait or not any(may_end) or time.monotonic() >= deadline:
            return
        time.sleep(_PATIENCE / 20)


def hurry_all() -> None:
    for hold in list(active):
        hold.hurry()
    release_ended(wait=True)

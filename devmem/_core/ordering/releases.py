"""The one list of releases that wait for something whose end devmem is not told of.

A copy that is still running keeps both its ends. A CUDA graph keeps the buffers that it may use. A segment
that a pool gives back stays with the driver until the work on it ends. Each is a `Release`, and is asked
whether it is over whenever the answer matters: before a pool grows, and for a trim or a snapshot.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ..ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._native.allocation import Allocation

_FEW = 8


class Release(ABC):
    """It keeps its memory by referring to it."""

    @abstractmethod
    def is_over(self) -> bool:
        """It never raises, and never waits for the device."""

    def hurry(self) -> None:  # noqa: B027
        """Memory is short: wait for the end, if that would free an allocation."""

    def holder_of(self, allocation: Allocation) -> str | None:
        """How a report names it, if it keeps this allocation."""
        return None


waiting: dict[Release, None] = {}  # Oldest first.
# Each brings the books up to date with what has happened outside Python, such as a C library's release.
collectors: list[Callable[[], None]] = []


def add(release: Release) -> None:
    waiting[release] = None


def remove(release: Release) -> None:
    waiting.pop(release, None)


def poll(release: Release) -> bool:
    """Let go of it if it is over, and say whether it was."""
    is_over = release.is_over()
    if is_over:
        remove(release)
    return is_over


def catch_up() -> None:
    """Let go of all that are over, and run the `collectors`."""
    if not ledger.forked:
        for release in list(waiting):
            poll(release)
        for collect in collectors:
            collect()


def catch_up_now_and_then() -> None:
    """Keep finished ones from piling up. With many, it polls them only when their number doubles."""
    if len(waiting) <= _FEW or len(waiting).bit_count() == 1:
        catch_up()


def holder_of(allocation: Allocation) -> str | None:
    return next(filter(None, (each.holder_of(allocation) for each in list(waiting))), None)


def hurry_all() -> None:
    for release in list(waiting):
        release.hurry()
    catch_up()

"""Follows a running loop from step to step, for `report()` and `watch()`, and says what keeps growing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from .._backends import pytorch
from .._core.ledger import ledger
from .._core.units import format_bytes, format_rate
from .._native.history import History
from .growth import bytes_per_step, keeps_growing
from .places import callers_of, describe_stack, library_in
from .room import room_on

if TYPE_CHECKING:
    from .._core.backend import Meter
    from .._core.ledger import Account
    from .._native.stacks import StackTable, StackTotals
    from .snapshot import Snapshot
    from .untracked import Readings

_ENOUGH = 40  # Steps.
_MAX_IDLE_STACKS = 1000
_UNTRACKED_STEP = 8 << 20
_IN_POOLS = "memory in use in the libraries' pools"
_IN_TENSORS = "the memory in PyTorch's tensors"
_CACHED = "the cache of the libraries' pools"
_UNTRACKED = "untracked memory"


@dataclass(frozen=True)
class Growth:
    subject: str
    held: int
    rate: float  # Bytes per step.
    room: int | None

    def text(self, step: str) -> str:
        """A sentence in which a step is called a `step`."""
        left = "" if self.room is None else f", about {int(self.room / self.rate):,} {step}s left"
        return (
            f"{self.subject} keeps growing: +{format_rate(self.rate)} per {step}, "
            f"{format_bytes(self.held)} held{left}"
        )


class _JudgedHistory:
    """It is judged about once for each stretch, and only after a rise or while it counts as growing."""

    def __init__(self) -> None:
        self.history, self.rate = History(), 0.0
        self._previous, self._has_news, self._judge_at = 0, False, _ENOUGH

    def add(self, step: int, count: int, nbytes: int) -> None:
        history = self.history
        history.add(step, count, nbytes)
        if nbytes != self._previous:  # Most figures are the same at every step.
            self._has_news |= nbytes > self._previous
            self._judge_at -= history.stride * bool(self.rate and nbytes < self._previous)
            self._previous = nbytes
        if (self._has_news or self.rate) and history.steps >= self._judge_at:
            self._has_news, self._judge_at = False, history.steps + history.stride
            stretches = history.stretches() if history.has_risen() else []
            is_growing = stretches and keeps_growing(stretches, history.steps, step, is_running=True)
            self.rate = bytes_per_step(stretches, history.stride) if is_growing else 0.0


class Trend:
    """One figure's history, and a second that begins with its latest climb.

    A leak that begins late in a long loop would take long to show in the first.
    """

    def __init__(self) -> None:
        self._whole = _JudgedHistory()
        self._latest: _JudgedHistory | None = None
        self._steps = self._highest = self._highest_at = 0

    def add(self, count: int, nbytes: int) -> float:
        """Take a step. Returns the bytes per step if the figure keeps growing, else 0."""
        step = self._steps = self._steps + 1
        self._whole.add(step, count, nbytes)
        if step - self._highest_at > _ENOUGH:
            self._latest = _JudgedHistory() if nbytes > self._highest else None
        if nbytes > self._highest:
            self._highest, self._highest_at = nbytes, step
        if self._latest is None:
            return self._whole.rate
        self._latest.add(step, count, nbytes)
        return self._latest.rate or self._whole.rate


class Trends:
    """Takes, at each step of a loop, what each call stack holds, and the figures that belong to no stack."""

    def __init__(self) -> None:
        self._table: StackTable | None = None
        self._stacks: dict[StackTotals, Trend] = {}
        self._figures = {subject: Trend() for subject in (_IN_POOLS, _CACHED, _UNTRACKED)}
        self._whole_cards: set[Meter] = set()
        follow_stacks()

    def add(self, now: Snapshot, readings: Readings) -> list[Growth]:
        """Take a step, and return what keeps growing, fastest first."""
        found = self._add_stacks(now)
        if self._whole_cards != readings.whole_cards():  # The two kinds of figure cannot be compared.
            self._whole_cards, self._figures[_UNTRACKED] = readings.whole_cards(), Trend()
        # A meter also shows the interpreter's own small changes, so it counts only in large steps.
        untracked = readings.unexplained() // _UNTRACKED_STEP * _UNTRACKED_STEP
        for subject, value in [
            (_IN_POOLS, now._in_use() - now._held()),
            (_CACHED, now.library_cached_bytes),
            (_UNTRACKED, untracked),
        ]:
            rate = self._figures[subject].add(0, value)
            # Slower growth beside a leak is only its echo, such as a pool's rounding of the leaked arrays.
            if rate and all(rate >= each.rate for each in found):
                found.append(Growth(self._name_of(subject), value, rate, None))
        return sorted(found, key=lambda growth: -growth.rate)

    def _name_of(self, subject: str) -> str:
        if subject is _UNTRACKED and self._whole_cards:
            return f"{subject} on the whole card"
        return _IN_TENSORS if subject is _IN_POOLS and pytorch.pools() else subject

    def _add_stacks(self, now: Snapshot) -> list[Growth]:
        if self._table is not follow_stacks():
            self._table, self._stacks = ledger.stacks, {}
        found, stacks = [], list(follow_stacks().stacks)
        for stack in stacks:
            trend = self._stacks.get(stack)
            if trend is None and stack.count:
                trend = self._stacks[stack] = Trend()
                trend.add(0, 0)  # What it held at the step before.
            if trend is not None and (rate := trend.add(stack.count, stack.nbytes)):
                found.append(_growth_of(stack, rate, stacks, now))
        if len(self._stacks) > _MAX_IDLE_STACKS:
            self.forget_idle()
        return found

    def forget_idle(self) -> None:
        self._stacks = {stack: trend for stack, trend in self._stacks.items() if stack.count}


def follow_stacks() -> StackTable:
    """From now on, each allocation is also counted by its call stack."""
    if ledger.stacks is None:
        ledger.stacks = ledger.new_stack_table()
    return ledger.stacks


def _growth_of(stack: StackTotals, rate: float, stacks: list[StackTotals], now: Snapshot) -> Growth:
    line, account = stack.site.key, cast("Account", stack.device)
    is_shared = sum(each.site.key == line for each in stacks) > 1
    subject = describe_stack(line, callers_of(stack) if is_shared else (), library_in(stack.calls))
    held = stack.nbytes if is_shared else account.held_at(line)
    return Growth(subject, held, rate, None if account.on_host else room_on(account, now, held))

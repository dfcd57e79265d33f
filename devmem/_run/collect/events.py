"""Listens to a program: its allocations by call stack, its failures, its faults and its collections."""

from __future__ import annotations

import gc
import time
from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..._backends.opencl.observer import native as observer
from ..._core.ledger import ledger
from ..._core.ordering import releases
from ..._core.pools import leaks
from ..._core.sanitizer import damage
from ..._diagnostics.places import library_in
from ..._native.sites import describe
from ..._tracking.activity import note_thread
from ..record import Fault, Held, Holder, Line, Shortage
from .errors import contained
from .holders import SearchBudget, holders_of
from .out_of_memory import calls_of_request, picture

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._core.ledger import Account, Limit, Misuse
    from ..._core.sanitizer.damage import Damage
    from ..._native.allocation import Allocation
    from ..._native.sites import CallSite
    from ..._native.stacks import StackTotals

# A stack's holders are looked for when it holds this many allocations, and again each time that quadruples.
_FIRST_SEARCH = 16
_MAX_PICTURES, _MAX_FAILURES, _MAX_LINES = 4, 100, 1000


class Events:
    """`on_news(is_urgent)` is called, in the allocating thread, when a report would now say something new."""

    def __init__(self, on_news: Callable[[bool], None]) -> None:
        releases.catch_up()
        observer.forget_past_backlog()
        self.table = ledger.new_stack_table()
        self.budget = SearchBudget()
        self.shortages: dict[Line, Shortage] = {}
        self.failure_counts: dict[Line, int] = {}
        self.failure_times: list[float] = []  # On the monotonic clock.
        self.finalized: dict[Line, Held] = {}
        self.damage: dict[Line, Fault] = {}  # By the line that allocated.
        self.misuses: dict[tuple[Line, Line], Fault] = {}  # By that, and the line of the refused call.
        self.contexts_made: dict[Account, Counter[Line]] = {}
        self.holders: dict[StackTotals, Holder] = {}  # As they were while the stack grew.
        self._on_news = on_news
        self._undo = ExitStack()
        for name, value in [
            ("stacks", self.table),
            ("on_new_thread", note_thread),
            ("observer", self._notice),
            ("on_failure", self._note_failure),
            ("on_misuse", self._note_misuse),
            ("on_context", self._note_context),
        ]:
            self._undo.callback(setattr, ledger, name, getattr(ledger, name))
            setattr(ledger, name, value)
        ledger.notice_above = 0
        for hooks, hook in [
            (leaks.listeners, self._note_leak),
            (damage.listeners, self._note_damage),
            (gc.callbacks, ledger.note_collection),
        ]:
            hooks.append(hook)  # type: ignore[attr-defined]
            self._undo.callback(hooks.remove, hook)  # type: ignore[attr-defined]

    def stop(self) -> None:
        self._undo.close()

    @contained("note a buffer that was never closed")
    def _note_leak(self, allocation: Allocation) -> None:
        line, device = allocation.site.key, allocation.totals.device.id  # type: ignore[attr-defined]
        held = self.finalized.setdefault(line, Held(line=line, device=device, count=0, nbytes=0, holder=None))
        held["count"] += 1
        held["nbytes"] += allocation.nbytes

    @contained("note a bad write")
    def _note_damage(self, found: Damage) -> None:
        text, advice = found.text.split("\n")
        fault = Fault(
            text=text, advice=advice, line=found.line, library="", device=found.account.id,
            nbytes=found.nbytes, count=0,
        )  # fmt: skip
        self._count(self.damage.setdefault(found.line, fault))

    @contained("note a refused call")
    def _note_misuse(self, misuse: Misuse, calls: list[CallSite] | None) -> None:
        calls = calls_of_request(calls)
        line = ledger.sites.user(calls).key
        stacks = [each for each in list(self.table.stacks) if each.site.key == misuse.made_at]
        fault = Fault(
            text=f"{describe(*line)}: {misuse.fault}", advice=misuse.fix, line=line,
            library=library_in(calls), device=stacks[0].device.id if stacks else None,  # type: ignore[attr-defined]
            nbytes=misuse.nbytes, count=0,
        )  # fmt: skip
        if len(self.misuses) < _MAX_LINES:
            self._count(self.misuses.setdefault((misuse.made_at, line), fault))

    @contained("note a new context")
    def _note_context(self, account: Account, calls: list[CallSite] | None) -> None:
        made = self.contexts_made.setdefault(account, Counter())
        made[ledger.sites.user(calls).key if len(made) < _MAX_LINES else ("other lines", 0, "")] += 1

    def _count(self, fault: Fault) -> None:
        fault["count"] += 1
        if fault["count"] == 1:
            self._on_news(True)  # The next one may crash the program.

    @contained("follow an allocation")
    def _notice(self, stack: StackTotals) -> None:
        # Each new high of an eighth more is saved at once, so that a sudden end cannot hide it.
        held = ledger.in_use + ledger.external
        is_fuller = held > ledger.notice_above
        if is_fuller:
            ledger.notice_above = held + held // 8
        if stack.count >= stack.notice_at:
            is_first = stack.notice_at == 1
            stack.notice_at = max(_FIRST_SEARCH, 4 * stack.count)
            if not is_first:
                self._search(stack)
        self._on_news(is_fuller)

    def _search(self, stack: StackTotals) -> None:
        """What a function holds is gone once it returns, so its holders are looked for while they exist."""
        known = self.holders.get(stack)
        if (known is None or known["nbytes"] < stack.nbytes / 8) and self.budget.allows():
            with self.budget.spend() as seconds:
                members = [each for each in ledger.allocations() if each.stack_totals is stack]
                # The newest is being made right now, and has no holder yet.
                members = sorted(members, key=lambda each: each.serial)[:-1]
                found = holders_of({stack: members}, seconds=seconds, is_from_earlier=True)
            self.holders |= {key: each for key, each in found.items() if each["name"] or known is None}

    @contained("note a failed allocation")
    def _note_failure(
        self, account: Account, nbytes: int, limit: Limit | None, calls: list[CallSite] | None
    ) -> None:
        if len(self.failure_times) < _MAX_FAILURES:
            self.failure_times.append(time.monotonic())
        calls = calls_of_request(calls)
        line = ledger.sites.user(calls).key
        # It is counted before the picture is taken, as other threads may fail on the same line meanwhile.
        if line in self.failure_counts or len(self.failure_counts) < _MAX_PICTURES:
            self.failure_counts[line] = count = self.failure_counts.get(line, 0) + 1
            if count == 1:
                self.shortages[line] = picture(account, nbytes, limit, calls)
        self._on_news(True)

"""Reads the call stacks and the peak for a record."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import TYPE_CHECKING, cast

from ..._diagnostics.peak import sites_among
from ..._diagnostics.places import callers_of, library_in
from ..._native.sites import Origin
from ..._native.stacks import StackTotals
from ..record import Holder, Line, Peak, Stack
from .bytecode import is_in_comprehension

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from ..._core.ledger import Account
    from ..._native import peaks

_MAX_STACKS = 400  # Of each sort: those that have risen, and the largest.
_FEWEST_STEPS = 5  # With fewer, no stack is judged to grow.
_BUSY_STEPS = 8


def _has_risen(stack: StackTotals) -> bool:
    return stack.history.steps >= _FEWEST_STEPS and stack.history.has_risen()


def read_stacks(
    stacks: list[StackTotals], holders: Mapping[StackTotals, Holder], wanted_lines: Collection[Line]
) -> list[Stack]:
    """Those that can matter to a report."""
    chosen = heapq.nlargest(_MAX_STACKS, filter(_has_risen, stacks), key=lambda each: each.most)
    chosen += heapq.nlargest(_MAX_STACKS, stacks, key=lambda each: (each.site.key in wanted_lines, each.most))
    return [_as_data(each, holders.get(each)) for each in dict.fromkeys(chosen)]


def _as_data(stack: StackTotals, holder: Holder | None) -> Stack:
    history, account, has_risen = stack.history, cast("Account", stack.device), _has_risen(stack)
    return Stack(
        line=stack.site.key,
        callers=callers_of(stack),
        library=library_in(stack.calls),
        device=account.id,
        on_host=account.on_host,
        count=stack.count,
        nbytes=stack.nbytes,
        most=stack.most,
        allocations=stack.allocations,
        steps=history.steps,
        stride=history.stride,
        history=history.stretches() if has_risen else (),
        last_step=history.last,
        first_launch=stack.first_launch,
        last_launch=stack.last_launch,
        is_in_comprehension=has_risen and any(map(is_in_comprehension, stack.calls)),
        collected_count=stack.collected_count,
        collected_bytes=stack.collected_bytes,
        holder=holder,
    )


def read_loops(stacks: list[StackTotals]) -> list[tuple[int, int]]:
    """The spans of the busy stacks, in order, without those that lie inside an earlier one."""
    spans = sorted(
        [(each.history.first, each.history.last) for each in stacks if each.history.steps >= _BUSY_STEPS]
    )
    loops: list[tuple[int, int]] = []
    for first, last in spans:
        if not loops or last > loops[-1][1]:
            loops.append((first, last))
    return loops


def read_peak(peak: peaks.Peak, stacks: Collection[StackTotals]) -> Peak:
    """`stacks` are those of the present table. Memory from before it has only its line."""
    nbytes, shares = peak.shares()
    by_line: Counter[Line] = Counter()
    for site in sites_among(shares):
        by_line[site.file, site.line, site.function] += site._held()
    by_calls: Counter[tuple[Line, ...]] = Counter()
    rest, known = Counter(by_line), set(stacks)
    for stack, _, share, _, _ in shares:
        if isinstance(stack, StackTotals) and stack in known and not cast("Account", stack.device).on_host:
            by_calls[_outermost_first(stack)] += share
            rest[stack.site.key] -= share
    by_calls.update({(line,): share for line, share in rest.items() if share > 0})
    return Peak(nbytes=nbytes, lines=by_line.most_common(), stacks=by_calls.most_common(_MAX_STACKS))


def _outermost_first(stack: StackTotals) -> tuple[Line, ...]:
    # A library's calls that lie outside the user's own, such as pytest's, are the same for every stack.
    calls = list(stack.calls)
    while any(each.origin == Origin.USER for each in calls) and calls[-1].origin != Origin.USER:
        calls.pop()
    return tuple([each.key for each in reversed(calls) if each.key[0] != "<string>"])

"""Judges whether a call stack kept growing over a whole run. `docs/verdicts.md` states the rule.

All it reads is the least that the stack held in each stretch of its allocations. Time is counted in the
allocations of the whole process, so that a stack that allocates ever more seldom is seen to slow down.
"""

from __future__ import annotations

import bisect
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

from .bytecode import is_in_comprehension

if TYPE_CHECKING:
    from collections.abc import Sequence

    from .._native.stacks import StackTotals

_ENOUGH = 32  # Allocations, to tell a leak from set-up.
_ENOUGH_IF_RARE, _RARE_SPAN = 5, 40
_MIN_RISES = 4
_SHOWN_FROM = 8  # A stack that rose this often and never fell is shown, even if it is not judged to grow.
_STALLS = 4  # How many of its usual gaps between rises may pass before a climb counts as over.
_CHANCE = 0.05


class Climb(NamedTuple):
    rate: float  # Bytes per allocation.
    held: int  # At its highest.
    keeps_growing: bool
    is_recent: bool  # Whether it was still rising near the end.


def judge(stacks: Sequence[StackTotals]) -> dict[StackTotals, Climb]:
    """The stacks that kept growing, and those that rose and never fell."""
    end = max([stack.last for stack in stacks], default=0)
    histories = {stack: stack.stretches() for stack in stacks if stack.allocations >= _ENOUGH_IF_RARE}
    busy = sorted((history[0][0], stack.last) for stack, history in histories.items() if len(history) >= 8)
    latest = list(itertools.accumulate([last for _, last in busy], max))
    found = {}
    for stack, history in histories.items():
        # A stack that seldom allocates may be silent long before its loop ends. So the loop is taken to last
        # until the last allocation of any busy stack that was already running by then.
        beside = bisect.bisect_right(busy, (stack.last, end))
        loop_end = max(stack.last, latest[beside - 1] if beside else 0)
        if climb := _judge(stack, history, loop_end, end):
            found[stack] = climb
    return found


def _judge(
    stack: StackTotals, history: list[tuple[int, int, int, int]], loop_end: int, end: int
) -> Climb | None:
    starts, counts, sizes, highs = zip(*history, strict=True)
    floors = _floors(sizes)
    if floors[-1] <= floors[0]:
        return None
    was_freed = stack.count < min(counts[len(counts) // 2 :]) / 2
    # Memory that was freed since is excused in two cases: a comprehension was only building its result, or a
    # reference cycle held it, which is a finding of its own.
    if was_freed and (stack.collected_count or any(map(is_in_comprehension, stack.calls))):
        return None
    began = max(bisect.bisect_right(floors, floors[0]) - 1, 0)
    rate = (floors[-1] - floors[began]) / ((len(floors) - 1 - began) * stack.stride)
    span = loop_end - starts[0]
    is_recent = end - loop_end <= span / 2
    is_rare = span >= max(_RARE_SPAN, 4 * stack.allocations)
    if is_recent and (stack.allocations >= _ENOUGH or is_rare):
        # Counts show a small leak among large temporaries. Bytes show one array that keeps getting larger.
        by_count = _keeps_rising(starts, counts, counts, 1, loop_end)
        by_bytes = stack.allocations >= _ENOUGH and _keeps_rising(starts, sizes, highs, 0, loop_end)
        if by_count or by_bytes or _rose_late(history):
            return Climb(rate, stack.most, True, True)
    if stack.allocations >= _SHOWN_FROM and stack.count == stack.allocations:
        return Climb(rate, stack.most, False, end - stack.last <= (stack.last - starts[0]) / 8)
    return None


def _floors(lows: Sequence[int]) -> list[int]:
    """At each point, the least that was held from there on: what was never given back."""
    return list(itertools.accumulate(lows[::-1], min))[::-1]


def _keeps_rising(
    starts: Sequence[int], lows: Sequence[int], highs: Sequence[int], unit: int, end: int
) -> bool:
    """`unit` is what one leaked allocation adds to `lows`, or 0 if that is not known."""
    floors = _floors(lows)
    steps = [
        (start, b - a) for start, (a, b) in zip(starts[1:], itertools.pairwise(floors), strict=True) if b > a
    ]
    if not steps or not (resolution := _resolution(lows, highs)):
        return False
    if not unit:
        unit = min(rise for _, rise in steps)
    quarters = [0.0] * 4
    for (a, b), (before, start) in zip(itertools.pairwise(floors), itertools.pairwise(starts), strict=True):
        # A stretch may lie across two quarters, so its rise is spread over its length.
        for index in range(4):
            low, high = [starts[0] + (starts[-1] - starts[0]) * n / 4 for n in (index, index + 1)]
            quarters[index] += (b - a) / unit * max(min(start, high) - max(before, low), 0) / (start - before)
    # The first quarter may be warm-up, so it alone proves nothing.
    if len(steps) < _MIN_RISES or round(sum(quarters[1:])) < _MIN_RISES - 1 or not quarters[1] + quarters[2]:
        return False
    usual_gap = (steps[-1][0] - starts[0]) / min(sum(quarters), len(lows))
    part = (starts[-1] - starts[0]) / resolution
    if end - steps[-1][0] > max(_STALLS * usual_gap, 2 * part):
        return False
    return resolution < 16 or not _levels_off(*quarters)


def _resolution(lows: Sequence[int], highs: Sequence[int]) -> int:
    """Into how many parts the history can be cut, with their lows still in order. 0 if it is only noise."""
    settled = lows[len(lows) // 4 :]
    if all(a <= b for a, b in itertools.pairwise(settled)):
        return max(len(lows), 16)
    for count in (16, 8, 5):
        if len(lows) < 2 * count:
            continue
        cuts = list(itertools.pairwise([len(lows) * n // count for n in range(count + 1)]))
        parts = [min(lows[a:b]) for a, b in cuts]
        rises = [b - a for a, b in itertools.pairwise(parts)]
        # With few parts, a work queue whose length only wanders can have rising lows by chance. So with 8
        # parts the rises must also be of like size. With 5, the swings within each part must be far larger
        # than the rises as well, as they are in a training loop that leaks a little in each epoch.
        swings = [max(highs[a:b]) - low for (a, b), low in zip(cuts, parts, strict=True)]
        if count == 16:
            is_in_order = min(rises) >= 0
        elif count == 8:
            is_in_order = min(rises[1:]) > 0.35 * max(rises[1:]) and rises[0] >= 0
        else:
            is_in_order = min(rises) > 0.3 * max(rises) and min(swings) > 4 * max(rises)
        if is_in_order:
            return count
    return 0


def _levels_off(first: float, second: float, third: float, last: float) -> bool:
    """Whether the rises slow down, as those of a filling cache do, by more than chance would explain."""
    if last >= 0.7 * second:
        return False
    if first > 1.3 * second and second > third and last < 0.6 * second and first > 8:
        return True
    total = min(round(second + last), 200)
    few = round(last / (second + last) * total)
    return bool(sum(math.comb(total, n) for n in range(few + 1)) < _CHANCE * 2**total)


def _rose_late(history: list[tuple[int, int, int, int]]) -> bool:
    """Whether a leak began in the second half, is still going, and has dwarfed what came before."""
    _, counts, sizes, highs = zip(*history, strict=True)
    began = len(counts) - 1
    while began and counts[began - 1] < counts[began]:
        began -= 1
    is_long = len(counts) - began > 3 and counts[-1] - counts[began] >= _ENOUGH
    return bool(began >= len(counts) // 2 and is_long and sizes[-1] > 4 * max(highs[:began]))

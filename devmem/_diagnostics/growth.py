"""The one rule for whether an exact figure keeps growing. `docs/verdicts.md` states it.

All it reads is a history: the least and the most that was held in each stretch of steps. A step is a call of
`report()`, an iteration under `watch()`, or under `devmem run` an allocation. There time is counted in the
steps of the whole process, so that a stack that allocates ever more seldom is seen to slow down.
"""

from __future__ import annotations

import bisect
import itertools
import math
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from collections.abc import Sequence

# The time of its first step, its lowest count and bytes, and its highest bytes.
Stretch: TypeAlias = tuple[int, int, int, int]

ENOUGH = 32  # Steps, to tell a leak from set-up.
_ENOUGH_WITH_PAUSES = 80
_MIN_RISES = 4
_PACE = 0.75  # A rise that has slowed to this share of its earlier rate is levelling off.
_STALLS = 4  # How many of its usual gaps between rises may pass before a climb counts as over.
_CHANCE = 0.05


def keeps_growing(history: Sequence[Stretch], steps: int, end: int, *, is_running: bool = False) -> bool:
    """`end` is the time at which the loop ended, or with `is_running` the time that it has reached.

    A running loop is judged again and again, so a chance look of growth would come sooner or later. It must
    therefore also be rising just now, and at its earlier pace.
    """
    starts, counts, sizes, highs = zip(*history, strict=True)
    if min(sizes) >= sizes[-1]:
        return False
    # Counts show a small leak among large temporaries. Bytes show one array that keeps getting larger.
    figures = [(counts, counts, 1)] + [(sizes, highs, 0)] * (steps >= ENOUGH)
    for lows, tops, unit in figures:
        if _keeps_rising(starts, lows, tops, unit, end) and (not is_running or _keeps_its_pace(lows, steps)):
            return True
    return _rose_late(history)


def bytes_per_step(history: Sequence[Stretch], stride: int) -> float:
    """How fast it has grown since it began to. `stride` is the number of steps in a stretch."""
    floors = _floors([stretch[2] for stretch in history])
    began = bisect.bisect_right(floors, floors[0]) - 1
    return (floors[-1] - floors[began]) / max((len(floors) - 1 - began) * stride, 1)


def _floors(lows: Sequence[int]) -> list[int]:
    """At each point, the least that was held from there on: what was never given back."""
    return list(itertools.accumulate(lows[::-1], min))[::-1]


def _keeps_rising(
    starts: Sequence[int], lows: Sequence[int], highs: Sequence[int], unit: int, end: int
) -> bool:
    """`unit` is what one leaked allocation adds to `lows`, or 0 if that is not known."""
    floors = _floors(lows)
    rises = [
        (start, b - a) for start, (a, b) in zip(starts[1:], itertools.pairwise(floors), strict=True) if b > a
    ]
    if len(rises) < _MIN_RISES or not (resolution := _resolution(lows, highs)):
        return False
    quarters = _rises_by_quarter(starts, floors, unit or min(rise for _, rise in rises))
    # The first quarter may be warm-up, so it alone proves nothing.
    if round(sum(quarters[1:])) < _MIN_RISES - 1 or not quarters[1] + quarters[2]:
        return False
    usual_gap = (rises[-1][0] - starts[0]) / min(sum(quarters), len(lows))
    part = (starts[-1] - starts[0]) / resolution
    if end - rises[-1][0] > max(_STALLS * usual_gap, 2 * part):
        return False
    return resolution < 16 or not _levels_off(*quarters)


def _keeps_its_pace(lows: Sequence[int], steps: int) -> bool:
    floors = _floors(lows)
    *pauses, present = [len(list(run)) for _, run in itertools.groupby(floors)][1:]
    has_pauses = max(pauses) > 2
    # A climb with pauses could be a cache that sometimes hits. That takes longer to tell.
    if present > max(pauses) or (has_pauses and steps < _ENOUGH_WITH_PAUSES):
        return False
    # A cache that is filling slows down. A steady climb may have begun faster, as warm-up.
    start, middle, last = 0 if has_pauses else len(lows) // 4, len(lows) // 2, len(lows) - 1
    earlier = (floors[middle] - floors[start]) / (middle - start)
    return (floors[last] - floors[middle]) / (last - middle) >= _PACE * earlier


def _rises_by_quarter(starts: Sequence[int], floors: Sequence[int], unit: int) -> list[float]:
    quarters = [0.0] * 4
    bounds = list(itertools.pairwise([starts[0] + (starts[-1] - starts[0]) * n / 4 for n in range(5)]))
    for (a, b), (before, start) in zip(itertools.pairwise(floors), itertools.pairwise(starts), strict=True):
        # A stretch may lie across two quarters, so its rise is spread over its length.
        for index, (low, high) in enumerate(bounds if b > a else ()):
            if low < start and before < high:
                quarters[index] += (b - a) / unit * (min(start, high) - max(before, low)) / (start - before)
    return quarters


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


def _rose_late(history: Sequence[Stretch]) -> bool:
    """Whether a leak began in the second half, is still going, and has dwarfed what came before."""
    _, counts, sizes, highs = zip(*history, strict=True)
    began = len(counts) - 1
    while began and counts[began - 1] < counts[began]:
        began -= 1
    is_long = len(counts) - began > 3 and counts[-1] - counts[began] >= ENOUGH
    return bool(began >= len(counts) // 2 and is_long and sizes[-1] > 4 * max(highs[:began]))

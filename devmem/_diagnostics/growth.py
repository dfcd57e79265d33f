"""Decides which source lines keep growing. `docs/leaks.md` states the rule."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from .._core.ledger import ledger
from .._core.places import describe
from .._core.sizes import format_bytes

if TYPE_CHECKING:
    from .snapshot import Snapshot

Line: TypeAlias = tuple[str, int, str]

_PART = 8
_WINDOW = 5 * _PART
_SCALES = 16  # Each is twice as coarse as the last, so the longest window has 1.3 million samples.
_PACE = 0.75  # Of its earlier rate, below which a rise is levelling off.
_SIGMAS = 4
_MAX_IDLE_LINES = 1000


@dataclass(frozen=True)
class Growth:
    line: Line
    held: int
    rate: float  # Bytes per sample.
    room: int | None

    def text(self, step: str) -> str:
        """A sentence in which a sample is called a `step`."""
        rate = format_bytes(self.rate) if self.rate >= 1 else f"{self.rate:.2g} B"
        left = "" if self.room is None else f", about {int(self.room / self.rate):,} {step}s left"
        return (
            f"{describe(*self.line)} keeps growing: +{rate} per {step}, {format_bytes(self.held)} held{left}"
        )


class Series:
    """One line's history: at each scale, the least and the most it held in the last 40 spans."""

    def __init__(self) -> None:
        self.value = self._count = 0
        self._scales: list[deque[tuple[int, int]]] = []
        self._verdicts: dict[int, tuple[float, int]] = {}  # By scale: the rate, and the floor it rose to.
        self._crest = self._crest_at = 0  # The highest value that was followed by a fall.

    def add(self, value: int) -> None:
        if value < self.value > self._crest:
            self._crest, self._crest_at = self.value, self._count
        self.value = value
        self._count += 1
        span = (value, value)
        for scale in range(_SCALES):
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=_WINDOW))
            spans = self._scales[scale]
            spans.append(span)
            self._verdicts.pop(scale, None)
            if len(spans) == _WINDOW and span[0] > spans[-2 * _PART][0]:
                self._judge(scale)
            if self._count >> scale & 1:
                break
            span = (min(spans[-2][0], span[0]), max(spans[-2][1], span[1]))

    def _judge(self, scale: int) -> None:
        lows, highs = zip(*self._scales[scale], strict=True)
        floors = [min(lows[start : start + _PART]) for start in range(0, _WINDOW, _PART)]
        # Noise, a sawtooth and a few steps do not lift the floor in every part, or not clear of the noise.
        if any(a >= b for a, b in itertools.pairwise([*floors, lows[-1]])):
            return
        if floors[-1] <= max(lows[_PART : 2 * _PART]) or _wanders(lows[_PART:], floors):
            return
        *stalls, current = [len(list(run)) for _, run in itertools.groupby(lows[_PART:])]
        # Within 40 samples, an uneven climb is as likely a cache with some hits. It waits for more.
        if current > max(stalls) or (scale == 0 and max(stalls) > 2):
            return
        # A cache that is filling slows down. An even climb is excused its first part, as warm-up.
        first = 0 if max(stalls) > 2 else 1
        earlier = (floors[3] - floors[first]) / ((3 - first) * _PART)
        if (lows[-1] - floors[3]) / (2 * _PART - 1) < _PACE * earlier:
            return
        # A climb to a height from which the line fell before is another tooth, unless that was warm-up.
        is_recent = self._count - self._crest_at < _PART << scale
        if max(highs[-_PART:]) > self._crest or is_recent or self._crest_at <= _PART << scale:
            rate = (lows[-1] - floors[1]) / (_WINDOW - _PART - 1) / (1 << scale)
            self._verdicts[scale] = (rate, floors[-1])

    def rate(self) -> float:
        """Bytes per sample if the line keeps growing, else 0."""
        return next((rate for _, (rate, floor) in sorted(self._verdicts.items()) if self.value >= floor), 0.0)


def _wanders(values: tuple[int, ...], floors: list[int]) -> bool:
    """Whether a climb with falls in it could be a random walk, such as the length of a work queue."""
    steps = [b - a for a, b in itertools.pairwise(values)]
    rises = [b - a for a, b in itertools.pairwise(floors)]
    if min(steps) >= 0 or min(rises) > _PACE * max(rises):
        return False
    return sum(steps) < _SIGMAS * statistics.pstdev(steps) * math.sqrt(len(steps))


def held_by_line(snapshot: Snapshot) -> Counter[Line]:
    held: Counter[Line] = Counter()
    for site in snapshot.sites:
        held[site.file, site.line, site.function] += site._held()
    return held


class Trends:
    """Takes a snapshot at each step of a loop."""

    def __init__(self) -> None:
        self._series: dict[Line, Series] = {}
        self._started = False

    def add(self, snapshot: Snapshot) -> list[Growth]:
        """Take a sample, and return the lines that keep growing, fastest first."""
        held = held_by_line(snapshot)
        for line in held.keys() - self._series.keys():
            self._series[line] = Series()
            if self._started:
                self._series[line].add(0)
        self._started = True
        if len(self._series) > len(held) + _MAX_IDLE_LINES:
            self.forget_idle(snapshot)
        found = []
        for line, series in list(self._series.items()):
            series.add(held[line])
            if rate := series.rate():
                found.append(Growth(line, series.value, rate, room_for(snapshot, line)))
        return sorted(found, key=lambda growth: -growth.rate)

    def forget_idle(self, snapshot: Snapshot) -> None:
        for line in self._series.keys() - held_by_line(snapshot).keys():
            del self._series[line]


def room_for(snapshot: Snapshot, line: Line) -> int | None:
    """The bytes left before a line's memory meets its device's size or its pool's limit."""
    rooms = []
    for name, device in snapshot.devices.items():
        if held := held_by_line(device)[line]:
            account = ledger.accounts[name]
            rooms.append(account.capacity - device._held())
            # The books do not say which pool a line uses, but it is one that holds at least as much.
            rooms += [heap.limit - heap.in_use for heap in list(account.heaps) if heap.in_use >= held]
    return max(min(rooms), 0) if rooms else None

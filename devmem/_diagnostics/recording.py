"""Follows a whole program that has no loop to tell us of: its timeline, and the lines that keep growing."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .._core.ledger import Gauge, ledger
from .growth import Series, held_by_line
from .holders import NO_VARIABLE, allocations, find_holders
from .snapshot import Snapshot, books

if TYPE_CHECKING:
    from .._core.places import Place
    from .growth import Line

_POINTS = 512
_LINES_PER_POINT = 12
_MAX_LINES = 2000
_SAMPLES_PER_STRIDE, _DOUBLINGS = 100, 6  # A busy line is sampled ever less often, down to 1 time in 64.
_SEARCHES = 8
_STREAK = 8


@dataclass(frozen=True)
class Point:
    seconds: float
    live: int  # With retained and external bytes.
    cached: int
    reserved: int
    peak: int  # The most that was live since the point before.
    lines: dict[Line, int]


class Timeline:
    """At most 512 points however long the run. Two neighbours merge into the higher, so peaks stay."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._spacing = 0.0

    def add(self, point: Point) -> None:
        points = self.points
        if len(points) > 2 and points[-1].seconds - points[-3].seconds < self._spacing:
            points[-2:] = [_higher(*points[-2:])]
        points.append(point)
        if len(points) >= _POINTS:
            inner = [_higher(a, b) for a, b in zip(points[1:-1:2], points[2:-1:2], strict=True)]
            self.points = [points[0], *inner, point]
            self._spacing = 4 * point.seconds / _POINTS


def _higher(a: Point, b: Point) -> Point:
    return replace(
        a if a.live > b.live else b, peak=max(a.peak, b.peak), reserved=max(a.reserved, b.reserved)
    )


@dataclass(frozen=True)
class Climb:
    held: int
    rate: float  # Bytes per allocation.
    keeps_growing: bool  # If not, the climb was too short to judge, or ended long before the program did.
    holders: list[str]


class _Track:
    """One line, sampled when it allocates. `first` and `last` count the allocations of the whole process."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.series = Series()
        self.samples = self.allocations = self.first_bytes = self.streak = 0
        self.stride = 1
        self.first = self.last = ledger.serial
        self.searched = False
        self.holders: list[str] = []


class Recording:
    def __init__(self) -> None:
        self.timeline = Timeline()
        self.fullest = Snapshot()
        self._start = time.monotonic()
        self._next_point = 0.0
        self._tracks: dict[Line, _Track] = {}
        self._searches = _SEARCHES
        self._gauge = Gauge()
        self._lock = threading.Lock()
        self.sample()
        ledger.observer = self._allocated

    def stop(self) -> None:
        ledger.observer = None
        self.sample()
        self._gauge.close()

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def sample(self) -> None:
        """Add a point to the timeline. Another thread's or a signal handler's turn is skipped."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            began, now = self.seconds(), books()
            if now._held() >= self.fullest._held():
                self.fullest = now
            lines = dict(held_by_line(now).most_common(_LINES_PER_POINT))
            peak = max(self._gauge.read(), now._held())
            self.timeline.add(Point(began, now._held(), now.cached_bytes, now.reserved_bytes, peak, lines))
            self._next_point = began + 50 * (self.seconds() - began)  # At most 2% of the run.
        finally:
            self._lock.release()

    def _allocated(self, place: Place) -> int:
        line = place.key
        # A rise of a quarter over the fullest moment so far is never missed, however short the run.
        if (
            self.seconds() >= self._next_point
            or ledger.in_use + ledger.external > 1.25 * self.fullest._held()
        ):
            self.sample()
        track = self._tracks.get(line)
        if track is None:
            if len(self._tracks) >= _MAX_LINES:
                self._tracks.pop(min(list(self._tracks.items()), key=lambda item: item[1].last)[0], None)
            track = self._tracks[line] = _Track(place)
        held = _held_at(place)
        # Counted from the line's start only, so that the last tooth of a sawtooth is no climb.
        track.streak = track.streak + 1 if held > track.series.value and track.streak == track.samples else 0
        track.series.add(held)
        track.last = ledger.serial
        track.first_bytes = track.first_bytes or held
        track.samples += 1
        track.allocations += track.stride
        # What a function holds is gone once it returns, so the holders are looked for while they exist.
        if not track.searched and track.series.rate():
            track.searched = True
            track.holders = self._search(line)
        track.stride = 1 << min(track.samples // _SAMPLES_PER_STRIDE, _DOUBLINGS)
        return track.stride

    def _search(self, line: Line) -> list[str]:
        self._searches -= 1
        if self._searches < 0:
            return ["its holders were not looked for"]
        members = [each for each in allocations() if (each.place.file, each.place.line) == line[:2]]
        found = find_holders({(*line, None): members}, seconds=0.25).get((*line, None), [])
        return [text for text in found if NO_VARIABLE not in text]

    def climbs(self) -> dict[Line, Climb]:
        """The lines that were on the rise when they last allocated."""
        found = {}
        for line, track in list(self._tracks.items()):
            rate = track.series.rate()
            # Freed since, and held by no variable at the time: a comprehension was building its result.
            if (rate or track.streak >= _STREAK) and (track.holders or not rate or _still_held(track)):
                average = (track.series.value - track.first_bytes) / (track.allocations - 1)
                is_recent = ledger.serial - track.last <= (track.last - track.first) / 2
                found[line] = Climb(
                    held=track.series.value,
                    rate=average if average > 0 else rate / track.stride,
                    keeps_growing=rate > 0 and is_recent,
                    holders=track.holders,
                )
        return found


def _held_at(place: Place) -> int:
    return sum(account.held_at(place) for account in list(ledger.accounts.values()))


def _still_held(track: _Track) -> bool:
    return _held_at(track.place) > track.series.value / 2

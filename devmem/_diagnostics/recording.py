"""Follows a whole program that has no loop to tell us of: its timeline, and the lines that keep growing."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .._core.ledger import Gauge, ledger
from .growth import Growth, Series, held_by_line
from .holders import allocations, find_holders
from .snapshot import Snapshot, books

if TYPE_CHECKING:
    from .._core.places import Place
    from .growth import Line

_POINTS = 512
_LINES_PER_POINT = 12
_MAX_LINES = 2000
_SAMPLES_PER_STRIDE, _DOUBLINGS = 100, 6  # A busy line is sampled ever less often, down to 1 time in 64.
_SEARCHES = 8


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


class _Track:
    """One line, sampled when it allocates. Its moments are (allocations in the process, seconds)."""

    def __init__(self, now: tuple[int, float]) -> None:
        self.series = Series()
        self.samples = self.allocations = self.first_bytes = 0
        self.stride = 1
        self.first = self.last = now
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
        line, now = (place.file, place.line, place.function), (ledger.serial, self.seconds())
        # A rise of a quarter over the fullest moment so far is never missed, however short the run.
        if now[1] >= self._next_point or ledger.in_use + ledger.external > 1.25 * self.fullest._held():
            self.sample()
        track = self._tracks.get(line)
        if track is None:
            if len(self._tracks) >= _MAX_LINES:
                self._tracks.pop(min(list(self._tracks.items()), key=lambda item: item[1].last)[0], None)
            track = self._tracks[line] = _Track(now)
        track.series.add(sum(account.held_at(place) for account in list(ledger.accounts.values())))
        track.last = now
        track.first_bytes = track.first_bytes or track.series.value
        track.samples += 1
        track.allocations += track.stride
        # What a function holds is gone once it returns, so the holders are looked for while they exist.
        if self._searches > 0 and not track.holders and track.series.rate():
            self._searches -= 1
            members = [each for each in allocations() if (each.place.file, each.place.line) == line[:2]]
            track.holders = find_holders({(*line, None): members}, seconds=0.25).get((*line, None), [])
        track.stride = 1 << min(track.samples // _SAMPLES_PER_STRIDE, _DOUBLINGS)
        return track.stride

    def growing(self) -> dict[Growth, list[str]]:
        """The lines that grew until the end, with who held them. Set-up that was long ago does not count."""
        found = {}
        serial, seconds = ledger.serial, self.timeline.points[-1].seconds
        for line, track in list(self._tracks.items()):
            span = (track.last[0] - track.first[0], track.last[1] - track.first[1])
            is_recent = serial - track.last[0] <= span[0] / 2 and seconds - track.last[1] <= max(span[1], 1.0)
            if is_recent and (rate := track.series.rate()):
                average = (track.series.value - track.first_bytes) / (track.allocations - 1)
                rate = average if average > 0 else rate / track.stride
                found[Growth(line, track.series.value, rate, None)] = track.holders
        return dict(sorted(found.items(), key=lambda item: -item[0].held))

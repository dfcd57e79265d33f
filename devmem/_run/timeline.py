"""Memory over the time of a run."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_POINTS = 512
_LINES_PER_POINT = 20
_FIGURES = ("live", "cached", "untracked", "pinned")


class Point(TypedDict):
    seconds: float
    live: int  # With retained and external bytes.
    cached: int  # By devmem and by the libraries.
    untracked: int
    pinned: int
    peak: int  # The most that was live since the point before.
    lines: dict[str, int]  # The leading lines' shares of `live`.


class Timeline:
    """At most 512 points however long the run. Two neighbours merge into the higher, so peaks stay."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._spacing = 0.0

    def add(self, point: Point) -> None:
        points = self.points
        if len(points) > 2 and points[-1]["seconds"] - points[-3]["seconds"] < self._spacing:
            points[-2:] = [_higher(*points[-2:])]
        points.append(point)
        if len(points) >= MAX_POINTS:
            inner = [_higher(a, b) for a, b in zip(points[1:-1:2], points[2:-1:2], strict=True)]
            self.points = [points[0], *inner, point]
            self._spacing = 4 * point["seconds"] / MAX_POINTS


def _higher(a: Point, b: Point) -> Point:
    return {**max(b, a, key=_height), "peak": max(a["peak"], b["peak"])}


def _height(point: Point) -> int:
    return point["live"] + point["cached"] + point["untracked"]


def sum_timelines(timelines: list[tuple[float, Sequence[Point]]]) -> list[Point]:
    """Each timeline comes with its start. A process counts from its first point to its last.

    The time that it takes is in proportion to the points. So the sums are kept up to date point by point, but
    the lines are copied only for a point that is the highest of its part of the run.
    """
    timelines = [(start, points) for start, points in timelines if points]
    if len(timelines) == 1 and not timelines[0][0]:
        return list(timelines[0][1])
    events = sorted(
        (start + point["seconds"], index, number)
        for index, (start, points) in enumerate(timelines)
        for number, point in enumerate(points)
    )
    figures: Counter[str] = Counter()
    lines: Counter[str] = Counter()

    def count(point: Point, sign: int) -> None:
        for name in _FIGURES:
            figures[name] += sign * point[name]  # type: ignore[literal-required]
        for where, nbytes in point["lines"].items():
            lines[where] += sign * nbytes
            if not lines[where]:
                del lines[where]

    parts: dict[int, Point] = {}
    span = (events[-1][0] if events else 0) / (MAX_POINTS - 1) or 1.0
    for seconds, index, number in events:
        points = timelines[index][1]
        if number:
            count(points[number - 1], -1)
        count(point := points[number], 1)
        part, peak = int(seconds / span), figures["live"] - point["live"] + point["peak"]
        known = parts.get(part)
        peak = peak if known is None else max(peak, known["peak"])
        # An eighth more is worth a copy. So a part's point may be that much below its highest, but not
        # `peak`.
        if (
            known is None
            or figures["live"] + figures["cached"] + figures["untracked"] > _height(known) * 1.125
        ):
            known = parts[part] = Point(
                seconds=round(seconds, 4), live=figures["live"], cached=figures["cached"],
                untracked=figures["untracked"], pinned=figures["pinned"], peak=peak,
                lines=dict(lines.most_common(_LINES_PER_POINT)),
            )  # fmt: skip
        known["peak"] = peak
        if number == len(points) - 1:
            count(point, -1)
    return list(parts.values())

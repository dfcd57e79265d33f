"""Memory over the time of a run."""

from __future__ import annotations

from typing import TypedDict

MAX_POINTS = 512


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
    higher = max(b, a, key=lambda point: point["live"] + point["cached"] + point["untracked"])
    return {**higher, "peak": max(a["peak"], b["peak"])}

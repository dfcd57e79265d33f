"""The HTML report: one file, with its charts drawn here so that it needs no library or network."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .._core.sizes import format_bytes
from .templating import render

if TYPE_CHECKING:
    from collections.abc import Sequence

    from .findings import Findings

_WIDTH, _HEIGHT = 460, 190
_STACKED = 5


class _Axes:
    def __init__(self, seconds: Sequence[float], highest: int) -> None:
        self._seconds = seconds
        self._duration = seconds[-1] or 1.0
        step = 1 << max(math.ceil(math.log2(max(highest, 4) / 5)), 0)
        self._top = max(math.ceil(highest / step), 1) * step
        self.y_ticks = [(self._y(value), format_bytes(value)) for value in range(0, self._top + 1, step)]
        self.x_ticks = [(_WIDTH * n / 4, _clock(self._duration * n / 4)) for n in range(5)]

    def _y(self, value: int) -> float:
        return round(_HEIGHT * (1 - value / self._top), 1)

    def line(self, values: Sequence[int]) -> str:
        pairs = zip(self._seconds, values, strict=True)
        return " ".join(f"{_WIDTH * at / self._duration:.1f},{self._y(value)}" for at, value in pairs)

    def area(self, values: Sequence[int]) -> str:
        return f"0,{_HEIGHT} {self.line(values)} {_WIDTH},{_HEIGHT}"


def _clock(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.3g} {unit}"


def render_page(findings: Findings) -> str:
    points = findings.points
    seconds = [point.seconds for point in points]
    series = {
        name: [getattr(point, name) for point in points] for name in ("reserved", "cached", "peak", "live")
    }
    totals = _Axes(seconds, max(map(max, series.values())))
    by_line = _Axes(seconds, max(series["live"]))
    layers, heights = [], [0] * len(points)
    for row in sorted(findings.rows, key=lambda row: -row.most)[:_STACKED]:
        heights = [below + point.lines.get(row.line, 0) for below, point in zip(heights, points, strict=True)]
        layers.append((row.where, by_line.area(heights)))
    return render(
        "page.html",
        findings=findings,
        width=_WIDTH,
        height=_HEIGHT,
        totals=totals,
        lines={name: totals.line(values) for name, values in series.items()},
        by_line=by_line,
        layers=layers,
        rest=by_line.area(series["live"]),
    )

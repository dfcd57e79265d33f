"""The HTML report: one file, with its charts drawn here so that it needs no library or network."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._core.units import format_bytes
from ..._diagnostics.templating import render
from ..._native.sites import describe
from .text import reservations, rows, summary, verdict

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..report import Report

_WIDTH, _HEIGHT = 460, 190
_STACKED = 5
_MAX_ROWS = 1000


class _Axes:
    def __init__(self, seconds: Sequence[float], highest: int) -> None:
        self._seconds = seconds
        self._duration = seconds[-1] or 1.0
        step = 1 << max(math.ceil(math.log2(max(highest, 4) / 5)), 0)
        self._top = max(math.ceil(highest / step), 1) * step
        self.y_ticks = [(self.y(value), format_bytes(value)) for value in range(0, self._top + 1, step)]
        self.x_ticks = [(_WIDTH * n / 4, _clock(self._duration * n / 4)) for n in range(5)]

    def x(self, seconds: float) -> float:
        return round(_WIDTH * min(seconds / self._duration, 1), 1)

    def y(self, value: int) -> float:
        return round(_HEIGHT * (1 - value / self._top), 1)

    def line(self, values: Sequence[int]) -> str:
        pairs = zip(self._seconds, values, strict=True)
        return " ".join(f"{self.x(at)},{self.y(value)}" for at, value in pairs)

    def area(self, values: Sequence[int]) -> str:
        return (
            f"{self.x(self._seconds[0])},{_HEIGHT} {self.line(values)} {self.x(self._seconds[-1])},{_HEIGHT}"
        )


def _clock(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.3g} {unit}"


def _stacked(axes: _Axes, layers: dict[str, list[int]]) -> list[tuple[str, str]]:
    """Each layer's name and outline, lowest first. They are drawn in the other order, over one another."""
    tops = itertools.accumulate(layers.values(), lambda below, layer: list(map(operator.add, below, layer)))
    return [(name, axes.area(top)) for name, top in zip(layers, tops, strict=True)]


def render_page(report: Report) -> str:
    run = report["run"]
    has_data = any(
        each["live"] or each["cached"] or each["untracked"] or each["peak"] for each in run["timeline"]
    )
    points = run["timeline"] if has_data else []
    seconds = [point["seconds"] for point in points] or [0.0]
    series = {
        name: [point[name] for point in points] or [0]
        for name in ("live", "cached", "untracked", "peak", "pinned")
    }
    kinds = {name: series[name] for name in ("live", "cached", "untracked")}
    capacity = sum(
        {each["id"]: each["total_bytes"] for p in run["processes"] for each in p["devices"]}.values()
    )
    highest = max(*map(sum, zip(*kinds.values(), strict=True)), *series["peak"], *series["pinned"])
    is_nearly_full = 2 * highest >= capacity > 0  # Otherwise the device's size would flatten the data.
    totals, by_line = (
        _Axes(seconds, max(highest, capacity * is_nearly_full)),
        _Axes(seconds, max(series["live"])),
    )
    most = Counter(
        {
            describe(each["file"], each["line"], each["function"]): each["bytes"]
            for each in run["peak"]["lines"]
        }
    )
    for point in points:
        most |= Counter(point["lines"])
    # A line has one colour, in the chart, in the flame graph and in the table.
    colours = {where: f"line{rank}" for rank, (where, _) in enumerate(most.most_common(_STACKED))}
    leading = {where: [point["lines"].get(where, 0) for point in points] for where in colours}
    leading = {where: values for where, values in leading.items() if any(values)}
    table = rows(run)
    return render(
        "devmem._run.show",
        "page.html",
        run=run,
        findings=[(each["kind"], *each["text"].split("\n")) for each in run["findings"]],
        verdict=verdict(run),
        summary=summary(run),
        reservations=reservations(run),
        rows=table[:_MAX_ROWS],
        rows_left_out=max(len(table) - _MAX_ROWS, 0),
        colours=colours,
        flame=_flame_graph(run["peak"]),
        has_data=has_data,
        width=_WIDTH,
        height=_HEIGHT,
        totals=totals,
        kinds=_stacked(totals, kinds),
        peak=totals.line(series["peak"]),
        pinned=totals.line(series["pinned"]) if any(series["pinned"]) else None,
        capacity=totals.y(capacity) if is_nearly_full else None,
        failures=[totals.x(at) for at in run["failures"]],
        by_line=by_line,
        layers=_stacked(by_line, leading),
        rest=by_line.area(series["live"]),
    )


class _Box(NamedTuple):
    """One call in the flame graph of the peak. It is as wide as the memory that was alive under it."""

    where: str
    depth: int
    start: int  # In bytes from the left edge.
    nbytes: int


class _Call:
    def __init__(self) -> None:
        self.nbytes = 0
        self.callees: dict[str, _Call] = {}


def _flame_graph(peak: dict[str, Any]) -> list[_Box]:
    """The first box is the whole peak. Each call lies below its caller, with the largest on the left."""
    if not peak["bytes"]:
        return []
    root = _Call()
    for stack in peak["stacks"]:
        call = root
        for each in stack["calls"]:
            call = call.callees.setdefault(describe(each["file"], each["line"], each["function"]), _Call())
            call.nbytes += stack["bytes"]
    boxes = [_Box("all", 0, 0, peak["bytes"])]
    _place(root, 1, 0, boxes)
    return boxes


def _place(caller: _Call, depth: int, start: int, boxes: list[_Box]) -> None:
    for where, call in sorted(caller.callees.items(), key=lambda item: -item[1].nbytes):
        boxes.append(_Box(where, depth, start, call.nbytes))
        _place(call, depth + 1, start, boxes)
        start += call.nbytes

"""Lays out the peak as a flame graph: a box for each call, as wide as the memory that was alive under it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._native.sites import describe


class Box(NamedTuple):
    where: str
    depth: int
    start: int  # In bytes from the left edge.
    nbytes: int


class _Call:
    def __init__(self) -> None:
        self.nbytes = 0
        self.callees: dict[str, _Call] = {}


def flame_graph(peak: dict[str, Any]) -> list[Box]:
    """The first box is the whole peak. Each call lies below its caller, with the largest on the left."""
    if not peak["bytes"]:
        return []
    root = _Call()
    for stack in peak["stacks"]:
        call = root
        for each in stack["calls"]:
            call = call.callees.setdefault(describe(each["file"], each["line"], each["function"]), _Call())
            call.nbytes += stack["bytes"]
    boxes = [Box("all", 0, 0, peak["bytes"])]
    _place(root, 1, 0, boxes)
    return boxes


def _place(caller: _Call, depth: int, start: int, boxes: list[Box]) -> None:
    for where, call in sorted(caller.callees.items(), key=lambda item: -item[1].nbytes):
        boxes.append(Box(where, depth, start, call.nbytes))
        _place(call, depth + 1, start, boxes)
        start += call.nbytes

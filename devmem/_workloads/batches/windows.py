"""Turns rows that are each read once into batches that overlap.

The rows that two batches share are kept from the first, and not read again. So a row has always been read
before its result is written, and the output may be the source itself. A retry with fewer rows reads nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .readahead import ReadAhead
    from .sources import Rows


class Window(NamedTuple):
    """The batch from row `low` to `high`, whose result is wanted from `start` to `stop`."""

    start: int
    stop: int
    low: int
    high: int
    parts: list[tuple[NDArray[Any], NDArray[Any]]]  # For each source, the rows kept and those that follow.


class Windows:
    """`reader` must have room for the first batch: its rows, and one `overlap`."""

    def __init__(self, reader: ReadAhead, sources: list[Rows], rows: int, overlap: int) -> None:
        self._reader, self._overlap, self._length = reader, overlap, len(sources[0])
        self.position = 0  # The first row that has no result yet.
        self._kept = [np.empty((0, *each.shape[1:]), each.dtype) for each in sources]
        self._fresh = self._kept  # What the reader gave, from the first row that no batch has had.
        self._read_to = self._requested_to = 0
        self._request(rows + overlap)

    def _request(self, count: int) -> None:
        if (start := self._requested_to) < self._length:
            self._requested_to = min(start + count, self._length)
            self._reader.request(start, self._requested_to)

    def peek(self, rows: int) -> Window:
        """The next batch, with a result of up to `rows` rows."""
        if not len(self._fresh[0]) and self._read_to < self._length:
            self._read_to = self._requested_to
            self._request(rows)
            self._fresh = self._reader.take()
        start, overlap = self.position, self._overlap
        stop = min(start + rows, self._read_to - (overlap if self._read_to < self._length else 0))
        low, high = max(start - overlap, 0), min(stop + overlap, self._length)
        count = high - low - len(self._kept[0])
        parts = [(kept, fresh[:count]) for kept, fresh in zip(self._kept, self._fresh, strict=True)]
        return Window(start, stop, low, high, parts)

    def advance(self, window: Window) -> None:
        """Move past a batch. Call it before its result is written."""
        dropped = max(window.stop - self._overlap, 0) - window.low
        if self._overlap:
            self._kept = [
                np.concatenate([kept[dropped:], fresh[max(dropped - len(kept), 0) :]], dtype=kept.dtype)
                for kept, fresh in window.parts
            ]
        self._fresh = [fresh[len(window.parts[0][1]) :] for fresh in self._fresh]
        self.position = window.stop

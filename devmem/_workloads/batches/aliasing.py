"""Tells whether an array that is about to be written lies over a source, in memory or in a file."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..memory_maps import address, file_map, span

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_WORK: Any = 100_000  # For NumPy's exact test, which can take exponential time.


class Placement(NamedTuple):
    """Where an array's elements lie: in the file at `path`, or else in memory."""

    path: str | None
    origin: int  # The offset or the address of the first element.
    layout: tuple[object, ...]
    span: tuple[int, int]


def _placement(array: NDArray[Any], path: str | None, shift: int) -> Placement:
    low, high = span(array)
    layout = (array.shape, array.strides, array.itemsize)
    return Placement(path, address(array) + shift, layout, (low + shift, high + shift))


def _in_file(array: NDArray[Any]) -> Placement | None:
    if (mapped := file_map(array)) is None or mapped.filename is None:
        return None
    return _placement(array, os.fspath(mapped.filename), mapped.offset - address(mapped))


def lies_over(out: NDArray[Any], source: NDArray[Any], name: str) -> bool:
    """Whether `out` is `source`, element for element. Raises `ValueError` for any other overlap."""
    if not (out.nbytes and source.nbytes):
        return False
    ours, theirs = _in_file(out), _in_file(source)
    # Two maps of one file have different addresses.
    if ours is None or theirs is None or np.may_share_memory(out, source):
        with suppress(np.exceptions.TooHardError):
            if not np.shares_memory(out, source, max_work=_MAX_WORK):
                return False
        ours, theirs = _placement(out, None, 0), _placement(source, None, 0)
    elif not _is_one_file(ours, theirs) or ours.span[1] <= theirs.span[0] or theirs.span[1] <= ours.span[0]:
        return False
    if (ours.origin, ours.layout) != (theirs.origin, theirs.layout):
        raise ValueError(
            f"`out` overlaps the source, {name}, but not row for row, so results would overwrite rows that "
            "are still to be read. Give the source itself as `out`, or a separate array or file."
        )
    return True


def _is_one_file(ours: Placement, theirs: Placement) -> bool:
    assert ours.path is not None and theirs.path is not None
    try:
        return os.path.samefile(ours.path, theirs.path)
    except OSError:  # A mapped file may have been deleted since.
        return ours.path == theirs.path

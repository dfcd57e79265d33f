"""Finds the memory map under a NumPy array."""

from __future__ import annotations

import mmap
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if sys.platform == "win32":
    from .._system.windows import leave_working_set

if TYPE_CHECKING:
    from collections.abc import Iterator

    from numpy.typing import NDArray

_FAULT_AROUND = 2 << 20  # The system also maps the neighbours of a page that is touched.


def bases(array: object) -> Iterator[Any]:
    """The array and all that it is a view of, ending with what owns the memory."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def file_map(array: NDArray[Any]) -> np.memmap[Any, Any] | None:
    """The `np.memmap` that `array` views, as it was opened. Slices keep its `offset`, so theirs is wrong."""
    for each in bases(array):
        if isinstance(each, np.memmap) and isinstance(each.base, mmap.mmap):
            return each
    return None


def address(memory: NDArray[Any] | mmap.mmap) -> int:
    array = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
    return array.ctypes.data


def span(array: NDArray[Any]) -> tuple[int, int]:
    """The addresses of an array's lowest byte, and of the one after its highest."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low = address(array) + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def evict_around(mapping: mmap.mmap, array: NDArray[Any]) -> None:
    """As `evict`, for the pages that reading or writing a part of the mapping has touched."""
    origin, (low, high) = address(mapping), span(array)
    evict(mapping, low - origin - _FAULT_AROUND, high - origin + _FAULT_AROUND)


def evict(mapping: mmap.mmap, start: int, stop: int) -> None:
    """Stop counting these bytes as resident. Not for a private mapping, which would lose its changes."""
    start = max(start - start % mmap.PAGESIZE, 0)
    if sys.platform == "win32":
        leave_working_set(address(mapping) + start, min(stop, len(mapping)) - start)
    else:
        try:
            mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)
        except OSError:  # The pages are locked, so their owner wants them resident.
            return

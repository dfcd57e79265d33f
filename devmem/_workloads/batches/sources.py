"""The things that `batches` reads rows from, behind one interface."""

from __future__ import annotations

import mmap
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..._core.buffers.buffer import Buffer
from ..._core.sizes import layout
from ..._native.sites import printable
from ..memory_maps import address, evict, file_map, span
from .npy import NpyFile

if TYPE_CHECKING:
    from numpy.typing import NDArray

_WINDOW = 16 << 20
_FAULT_AROUND = 2 << 20  # The system also maps the neighbours of a page that is touched.


class Rows(ABC):
    """`shape` and `dtype` are as the device will hold them."""

    local = True  # Whether a small read is sure to be quick.

    def __init__(self, name: str, shape: Any, dtype: Any) -> None:
        self.name = name = printable(name)
        if shape is None or not len(shape):
            raise ValueError(f"cannot stream {name}: its shape is {shape}, so it has no rows.")
        try:
            self.shape, self.dtype, _ = layout(tuple(shape), dtype)
        except TypeError as error:
            raise TypeError(f"cannot stream {name}: {error}") from None

    def open(self) -> Self:
        """A reader for one pass, which the caller closes."""
        return self

    def close(self) -> None:
        return

    def view(self, start: int, stop: int) -> NDArray[Any] | None:
        """These rows, if they lie in memory ready to upload."""
        return None

    @abstractmethod
    def read(self, start: int, out: NDArray[Any]) -> None:
        """Fill `out`, which is C-contiguous and not empty, with the rows from `start`."""


class FileRows(Rows):
    """Keeps no file open but during a pass."""

    def __init__(self, path: str, file: NpyFile) -> None:
        self._path, self._file = path, file
        super().__init__(path, file.header.shape, file.header.dtype)

    def open(self) -> Self:
        file = NpyFile(self._path)
        if (file.header.shape, file.header.dtype) != (self._file.header.shape, self._file.header.dtype):
            file.close()
            raise ValueError(f"cannot stream {self.name}: its shape or dtype changed. Call batches() again.")
        return type(self)(self._path, file)

    def close(self) -> None:
        self._file.close()

    def read(self, start: int, out: NDArray[Any]) -> None:
        self._file.read(start, out)


class ArrayRows(Rows):
    def __init__(self, array: NDArray[Any]) -> None:
        mapped = file_map(array)
        super().__init__(str(getattr(mapped, "filename", None) or "an array"), array.shape, array.dtype)
        self._array = np.asarray(array)
        # The pages of a copy-on-write map may be the only copy of the user's changes.
        self._mapping = mapped.base if mapped is not None and mapped.mode != "c" else None

    def view(self, start: int, stop: int) -> NDArray[Any] | None:
        rows = self._array[start:stop]
        is_ready = self._mapping is None and rows.flags.c_contiguous and rows.dtype == self.dtype
        return rows if is_ready else None

    def read(self, start: int, out: NDArray[Any]) -> None:
        rows = self._array[start : start + len(out)]
        if not isinstance(self._mapping, mmap.mmap):
            out[...] = rows
            return
        # In windows, because a few rows of a transposed map touch pages all over the file.
        axis = max(range(rows.ndim), key=lambda axis: abs(rows.strides[axis]) * (rows.shape[axis] > 1))
        rows, out = rows.swapaxes(0, axis), out.swapaxes(0, axis)
        step = max(_WINDOW // max(abs(rows.strides[0]), 1), 1)
        origin = address(self._mapping)
        for index in range(0, len(rows), step):
            window = rows[index : index + step]
            out[index : index + step] = window
            low, high = span(window)
            evict(self._mapping, low - origin - _FAULT_AROUND, high - origin + _FAULT_AROUND)


class SlicedRows(Rows):
    """An h5py dataset, a zarr array, or anything else that can be sliced. It stays its owner's to close."""

    local = False

    def __init__(self, source: Any) -> None:
        super().__init__(_describe(source), source.shape, source.dtype)
        self._source = source
        self._direct = type(source).__module__.startswith("h5py.") and hasattr(source, "read_direct")
        self._direct &= self.dtype.kind in "iuf" and source.dtype == self.dtype

    def read(self, start: int, out: NDArray[Any]) -> None:
        wanted = slice(start, start + len(out))
        if self._direct:
            out.fill(0)  # HDF5 may leave alone what was never written, where slicing gives zeros.
            self._source.read_direct(out, wanted)
            return
        rows = np.asarray(self._source[wanted])
        if rows.shape != out.shape or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
            raise ValueError(
                f"cannot stream {self.name}: rows {wanted.start} to {wanted.stop} should be "
                f"{out.dtype} {out.shape}, but it gave {rows.dtype} {rows.shape}."
            )
        out[...] = rows


def _describe(source: Any) -> str:
    filename = getattr(getattr(source, "file", None), "filename", None)
    return f"{filename}:{getattr(source, 'name', '')}" if filename else f"a {type(source).__name__}"


def rows_of(source: Any) -> Rows:
    if isinstance(source, (str, bytes, os.PathLike)):
        path = os.path.expanduser(os.fsdecode(source))
        # Not abspath(), whose removal of ".." is wrong after a symbolic link.
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        file = NpyFile(path)
        file.close()
        return FileRows(path, file)
    if isinstance(source, np.ndarray):
        return ArrayRows(source)
    if isinstance(source, np.lib.npyio.NpzFile):
        raise ValueError(
            f"cannot stream {source!r}: it is an .npz archive. Pass one of its arrays, or save it as a .npy."
        )
    if isinstance(source, Buffer):
        raise TypeError("a Buffer is on the device already. Take its rows as views: buf[start:stop].")
    if all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        return SlicedRows(source)
    hint = " For several sources, pass a tuple." if isinstance(source, list) else ""
    raise TypeError(
        "a source is an array, a .npy path, or an object with shape, dtype and slicing, "
        f"not a {type(source).__name__}.{hint}"
    )

"""The things that `batches` reads rows from, behind one interface."""

from __future__ import annotations

import mmap
import os
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..._core.buffers.buffer import Buffer
from ..._core.sizes import layout
from ..._native.sites import printable
from ..memory_maps import evict_around, file_map
from .npy import NpyFile

if TYPE_CHECKING:
    from contextlib import ExitStack

    from numpy.typing import NDArray

_WINDOW = 16 << 20
# These packages let go of the GIL inside HDF5, which is not safe for two threads even on different files.
_NOT_THREAD_SAFE, _THEIR_LOCK = ("netCDF4", "tables"), threading.Lock()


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

    def __len__(self) -> int:
        return self.shape[0]

    def array(self) -> NDArray[Any] | None:
        """An array over the source itself, to compare places with. Its content is not read."""
        return None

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

    def array(self) -> NDArray[Any]:
        shape, fortran_order, dtype, offset = self._file.header
        return np.memmap(self._path, dtype, "r", offset, shape, "F" if fortran_order else "C")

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

    def array(self) -> NDArray[Any]:
        return self._array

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
        for index in range(0, len(rows), step):
            window = rows[index : index + step]
            out[index : index + step] = window
            evict_around(self._mapping, window)


class SlicedRows(Rows):
    """An h5py dataset, a zarr array, or anything else that can be sliced. It stays its owner's to close."""

    local = False

    def __init__(self, source: Any) -> None:
        super().__init__(describe(source), source.shape, source.dtype)
        self.source, self.lock = source, lock_for(source)
        self._direct = type(source).__module__.startswith("h5py.") and hasattr(source, "read_direct")
        self._direct &= self.dtype.kind in "iuf" and source.dtype == self.dtype

    def read(self, start: int, out: NDArray[Any]) -> None:
        wanted = slice(start, start + len(out))
        if self._direct:
            out.fill(0)  # HDF5 may leave alone what was never written, where slicing gives zeros.
            self.source.read_direct(out, wanted)
            return
        with self.lock:
            rows = np.asarray(self.source[wanted])
        if rows.shape != out.shape or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
            raise ValueError(
                f"cannot stream {self.name}: rows {wanted.start} to {wanted.stop} should be "
                f"{out.dtype} {out.shape}, but it gave {rows.dtype} {rows.shape}."
            )
        out[...] = rows


def lock_for(dataset: object) -> threading.Lock:
    """To hold while reading or writing it, as one thread may read while another writes."""
    return _THEIR_LOCK if type(dataset).__module__.partition(".")[0] in _NOT_THREAD_SAFE else threading.Lock()


def describe(source: Any) -> str:
    filename = getattr(getattr(source, "file", None), "filename", None)
    return f"{filename}:{getattr(source, 'name', '')}" if filename else f"a {type(source).__name__}"


def rows_of_all(source: Any) -> list[Rows]:
    """For one source, or for a tuple of them."""
    sources = [_rows_of(each) for each in (source if isinstance(source, tuple) else (source,))]
    if not sources:
        raise ValueError("the tuple of sources is empty. Give at least one.")
    if len(set(map(len, sources))) > 1:
        lengths = ", ".join(f"{each.name} has {len(each)} rows" for each in sources)
        raise ValueError(f"the sources are of unequal length: {lengths}.")
    return sources


def open_all(sources: list[Rows], stack: ExitStack) -> list[Rows]:
    """Readers for one pass, which `stack` closes."""
    opened = []
    for source in sources:
        opened.append(source.open())
        stack.callback(opened[-1].close)
    return opened


def _rows_of(source: Any) -> Rows:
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

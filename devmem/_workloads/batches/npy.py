"""Reads rows of a ``.npy`` file with plain reads, so that none of it stays in the process."""

from __future__ import annotations

import io
import math
import os
import stat
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from ..._core.buffers.casting import as_bytes
from ..._core.units import format_bytes
from ..._native.sites import printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_HEADER = 1 << 20
_SCRATCH = 4 << 20
_SMALL_GAP = 16 << 10  # Reading through this much costs about as much as a call that skips it.
_OTHER_FORMATS = {
    b"PK": "it is an .npz or zip archive. Unpack it, or save each array with np.save()",
    b"\x89HDF": "it is an HDF5 file. Open it with h5py and pass the dataset",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x80": "it is a pickle. Load it and save the array with np.save()",
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    offset: int


class NpyFile:
    """An open ``.npy`` file whose header is sound and whose data is all there, else `ValueError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for a writer.
            raise self._refusal("it is a folder" if os.path.isdir(path) else "it is not a regular file")
        self._file = io.FileIO(path)
        try:
            self.header = self._read_header()
            self._check_contents()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot stream {printable(self._path)}: {cause}.")

    def _read_header(self) -> Header:
        start = self._file.read(512)
        if not start.startswith(npy_format.MAGIC_PREFIX):
            raise self._refusal(_what_else(start))
        self._file.seek(0)
        version = npy_format.read_magic(io.BytesIO(self._header_bytes(npy_format.MAGIC_LEN)))
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise self._refusal(f"it claims .npy version {version[0]}.{version[1]}, which is unknown")
        length = int.from_bytes(self._header_bytes(2 if version == (1, 0) else 4), "little")
        if length > _MAX_HEADER:
            raise self._refusal(f"its header is damaged: it claims to be {format_bytes(length)} long")
        text = self._header_bytes(length)
        try:
            # NumPy has no public reader for version 3, which differs from 2 only in being UTF-8.
            text = text.decode().encode("ascii", "backslashreplace") if version == (3, 0) else text
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(
                io.BytesIO(struct.pack("<I", len(text)) + text), max_header_size=len(text)
            )
        except Exception as error:
            raise self._refusal(f"its header is damaged ({str(error)[:200]})") from error
        return Header(shape, fortran_order, dtype, self._file.tell())

    def _header_bytes(self, count: int) -> bytes:
        found = self._file.read(count)
        if len(found) < count:
            raise self._refusal("it is truncated inside its header. Copy or save it again")
        return found

    def _check_contents(self) -> None:
        shape, _, dtype, offset = self.header
        if dtype.hasobject:
            raise self._refusal("it holds pickled Python objects. Save it with a numeric dtype")
        if min(shape, default=0) < 0:
            raise self._refusal(f"its header is damaged: it gives the shape {shape}")
        needed, present = math.prod(shape) * dtype.itemsize, os.fstat(self._file.fileno()).st_size - offset
        if present < needed:
            raise self._refusal(
                f"it is truncated: {dtype} {shape} needs {needed:,} bytes and it has {present:,}. "
                "Copy or save it again"
            )

    def read(self, start: int, out: NDArray[Any]) -> None:
        """Fill the C-contiguous `out` with the rows from `start`."""
        shape, fortran_order, dtype, _ = self.header
        if fortran_order:
            out[...] = self._columns(start, len(out)).reshape(out.shape[::-1]).T
            return
        raw = out if out.dtype == dtype else np.empty(out.shape, dtype)
        self._read_into(raw, start * math.prod(shape[1:]))
        if raw is not out:
            out[...] = raw

    def _columns(self, start: int, count: int) -> NDArray[Any]:
        """The same rows of every column. In Fortran order each column is one run of the file."""
        (height, *rest), _, dtype, _ = self.header
        columns = np.empty((math.prod(rest), count), dtype)
        group = _SCRATCH // (height * dtype.itemsize)
        if group < 2 or (height - count) * dtype.itemsize > _SMALL_GAP:
            for index, column in enumerate(columns):
                self._read_into(column, index * height + start)
            return columns
        scratch = np.empty((min(group, len(columns)), height), dtype)
        for index in range(0, len(columns), group):
            whole = scratch[: len(columns) - index]
            self._read_into(whole, index * height)
            columns[index : index + group] = whole[:, start : start + count]
        return columns

    def _read_into(self, array: NDArray[Any], element: int) -> None:
        rest = as_bytes(array).data
        self._file.seek(self.header.offset + element * self.header.dtype.itemsize)
        while rest:
            count = self._file.readinto(rest)
            if not count:
                raise self._refusal("it was truncated while it was being read")
            rest = rest[count:]


def _what_else(start: bytes) -> str:
    if not start:
        return "it is empty"
    if npy_format.MAGIC_PREFIX.startswith(start):
        return "it is truncated inside its header. Copy or save it again"
    for magic, cause in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return cause
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or all(b >= 32 or b in b"\t\r\n" for b in start):
        return "it is a text file, not a .npy. Parse it, as np.loadtxt() does, and save it with np.save()"
    return "it does not start as a .npy does. For raw numbers, pass an np.memmap of it"

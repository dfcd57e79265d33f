"""The things that `map_batches` writes rows to, behind one interface."""

from __future__ import annotations

import errno
import math
import mmap
import os
import secrets
import shutil
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy_format

from ..._core.buffers.buffer import Buffer
from ..._core.buffers.casting import as_bytes, as_dtype
from ..._core.units import format_bytes
from ..._native.sites import printable
from ..._system.files import replace
from ..memory_maps import evict_around, file_map
from .aliasing import lies_over
from .sources import SlicedRows, describe, lock_for

if TYPE_CHECKING:
    from typing import BinaryIO

    from numpy.typing import NDArray

    from .sources import Rows


class Output(ABC):
    name: str
    local = True  # Whether a small write is sure to be quick.

    @abstractmethod
    def begin(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """The whole result will be like this. Raises `ValueError` or `TypeError` if that does not suit."""

    def view(self, start: int, stop: int) -> NDArray[Any] | None:
        """These rows, if a download can go straight to them."""
        return None

    @abstractmethod
    def write(self, start: int, rows: NDArray[Any]) -> None:
        """It may keep `rows`. The calls come in order, perhaps in another thread."""

    @abstractmethod
    def finish(self) -> Any:
        """All rows are written. Returns what the caller gets."""

    def open(self) -> None:  # noqa: B027
        """`close` follows, also if this raises."""

    def close(self) -> None:  # noqa: B027
        pass


class NewArray(Output):
    name = "a new array"

    def begin(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._array: NDArray[Any] = np.empty(shape, dtype)

    def view(self, start: int, stop: int) -> NDArray[Any]:
        return self._array[start:stop]

    def write(self, start: int, rows: NDArray[Any]) -> None:
        self._array[start : start + len(rows)] = rows

    def finish(self) -> NDArray[Any]:
        return self._array


class SlicedOutput(Output):
    """An h5py dataset, or anything else that takes slice assignment. It stays its owner's to close."""

    local = False

    def __init__(self, out: Any, sources: list[Rows]) -> None:
        self.name, self._out = describe(out), out
        shape = getattr(out, "shape", None)
        self._shape = None if shape is None else tuple(shape)
        self._dtype = out.dtype if isinstance(getattr(out, "dtype", None), np.dtype) else None
        if self._shape is not None and self._shape[:1] != sources[0].shape[:1]:
            raise ValueError(f"`out` has the shape {self._shape}, and the source has {len(sources[0])} rows.")
        same = [each for each in sources if isinstance(each, SlicedRows) and each.source is out]
        self._lock = same[0].lock if same else lock_for(out)

    def begin(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if self._shape not in (None, shape):  # Assignment would broadcast some wrong shapes.
            raise ValueError(f"`out` has the shape {self._shape}, and the result will have {shape}.")
        if self._dtype is not None and not np.can_cast(dtype, self._dtype, "same_kind"):
            raise TypeError(f"`out` holds {self._dtype}, which would lose a part of the {dtype} result.")

    def write(self, start: int, rows: NDArray[Any]) -> None:
        rows = rows if self._dtype is None else as_dtype(rows, self._dtype)  # It wraps no integer.
        with self._lock:
            self._out[start : start + len(rows)] = rows

    def finish(self) -> Any:
        return self._out


class ArrayOutput(SlicedOutput):
    local = True

    def __init__(self, out: NDArray[Any], sources: list[Rows]) -> None:
        super().__init__(out, sources)
        if not out.flags.writeable:
            raise ValueError("`out` is read-only. Give a writable array, or a path.")
        mapped = file_map(out)
        arrays = [(array, each.name) for each in sources if (array := each.array()) is not None]
        self._is_source = sum(lies_over(out, *each) for each in arrays) > 0
        # The pages of a copy-on-write map are the only copy of what is written there.
        self._mapping = mapped.base if mapped is not None and mapped.mode != "c" else None
        self._is_direct = False

    def begin(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().begin(shape, dtype)
        out = self._out
        is_plain = type(out) is np.ndarray and out.flags.c_contiguous and out.dtype == dtype
        self._is_direct = is_plain and self._mapping is None and not self._is_source

    def view(self, start: int, stop: int) -> NDArray[Any] | None:
        rows: NDArray[Any] | None = self._out[start:stop] if self._is_direct else None
        return rows

    def write(self, start: int, rows: NDArray[Any]) -> None:
        super().write(start, rows)
        if isinstance(self._mapping, mmap.mmap) and rows.nbytes:
            evict_around(self._mapping, self._out[start : start + len(rows)])


class FileOutput(Output):
    """Writes a temporary file beside the path, and renames it once it is complete.

    It uses plain writes. A memory map would stay resident, and get SIGBUS from a full disk.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._part = self._path.with_name(f".devmem-{secrets.token_hex(8)}.part")
        self._file: BinaryIO | None = None
        self.name = printable(path)
        if self._path.exists() and not self._path.is_file():
            kind = "a folder" if self._path.is_dir() else "not a regular file"
            raise ValueError(f"cannot write {self.name}: it is {kind}.")
        if Path(path).suffix.lower() not in ("", ".npy"):
            raise ValueError(
                f"cannot write {self.name}: a path as `out` gets a .npy file. For another format, open the "
                "file and pass its dataset."
            )
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    def open(self) -> None:
        if sys.platform == "win32" and self._path.exists():
            self._refuse_if_open()
        try:
            self._file = self._part.open("xb")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        with suppress(FileNotFoundError):
            shutil.copymode(self._path, self._part)

    def _refuse_if_open(self) -> None:
        """Windows would refuse only when all the work is done. Renaming it to itself asks the same now."""
        try:
            replace(self._path, self._path)
        except PermissionError:
            advice = "Windows replaces no file that is open or mapped. Drop any map of it, or earlier result"
            raise PermissionError(errno.EACCES, advice, str(self._path)) from None

    def begin(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        assert self._file is not None
        nbytes, disk = math.prod(shape) * dtype.itemsize, shutil.disk_usage(self._part.parent)
        if disk.total and nbytes > disk.free:  # A tmpfs with no limit gives its size as 0.
            need = f"the result takes {format_bytes(nbytes)}, and its disk has {format_bytes(disk.free)} free"
            raise OSError(errno.ENOSPC, need, str(self._path))
        # This is NumPy's one public way to write a header of any version. The map is dropped at once.
        offset = npy_format.open_memmap(self._part, "w+", dtype, shape).offset
        self._layout = dtype, offset, shape
        self._file.seek(offset)

    def write(self, start: int, rows: NDArray[Any]) -> None:
        assert self._file is not None
        self._file.write(as_bytes(rows).data)

    def finish(self) -> np.memmap[Any, Any]:
        assert self._file is not None
        self._file.flush()
        if self._path.is_file():  # Or a power cut could leave neither the old content nor the new.
            os.fsync(self._file.fileno())
        self._file.close()
        try:
            replace(self._part, self._path)
        except OSError as error:
            complete = self._part.rename(self._part.with_suffix(".npy"))
            error.add_note(f"The result is complete, and is in {printable(str(complete))}.")
            raise
        dtype, offset, shape = self._layout
        return np.memmap(self._path, dtype, "r", offset, shape)

    def close(self) -> None:
        try:
            if self._file is not None:
                with suppress(OSError):  # The error that brought us here matters more.
                    self._file.close()
        finally:
            with suppress(FileNotFoundError, NotADirectoryError):
                self._part.unlink()


def output_of(out: Any, sources: list[Rows]) -> Output:
    if out is None:
        return NewArray()
    if isinstance(out, (str, bytes, os.PathLike)):
        return FileOutput(os.fsdecode(out))
    if isinstance(out, np.ndarray):
        return ArrayOutput(out, sources)
    if isinstance(out, Buffer) or not hasattr(out, "__setitem__"):
        raise TypeError(
            f"`out` is a .npy path, or an array or dataset on the host, not a {type(out).__name__}."
        )
    return SlicedOutput(out, sources)

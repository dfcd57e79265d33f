"""Files that other processes can open for as long as this one keeps them open.

On Linux they have no name and are reached through /proc, so no way of dying leaves one behind.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._core.buffers.casting import as_bytes
from ..._core.errors import OutOfMemoryError
from ..._core.host_memory import host_memory
from ..._core.units import format_bytes
from ..memory_maps import address

if TYPE_CHECKING:
    from numpy.typing import NDArray

_HAS_PROC = sys.platform == "linux" and os.path.isdir("/proc/self/fd")
_SHM = "/dev/shm"
_CHUNK = 8 << 20


class Locator(NamedTuple):
    """Where a file is, and enough to tell it from a later one in the same place."""

    path: str
    identity: tuple[int, int, int]

    @classmethod
    def of(cls, file: IO[bytes]) -> Locator:
        # /proc may belong to another PID namespace than getpid() answers for.
        path = f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}" if _HAS_PROC else file.name
        return cls(path, _identity(os.fstat(file.fileno())))

    def exists(self) -> bool:
        try:
            return _identity(os.stat(self.path)) == self.identity
        except (FileNotFoundError, ProcessLookupError):
            return False

    def open(self) -> int:
        # Windows opens a file that is deleted on close only for those who ask for the same.
        temporary = os.path.basename(self.path).startswith("devmem-share-")
        return os.open(self.path, os.O_RDONLY | (getattr(os, "O_TEMPORARY", 0) if temporary else 0))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _folder() -> str:
    return _SHM if sys.platform == "linux" and os.access(_SHM, os.W_OK) else tempfile.gettempdir()


def temporary() -> IO[bytes]:
    make = tempfile.TemporaryFile if _HAS_PROC else tempfile.NamedTemporaryFile
    return make(buffering=0, prefix="devmem-share-", dir=_folder())


def reopen(mapped: np.memmap[Any, Any]) -> IO[bytes] | None:
    """The file of a memory map, unless its name is gone or now belongs to another file."""
    if mapped.filename is None:
        return None
    try:
        if _HAS_PROC and _mapped_path(address(mapped)) != os.path.realpath(mapped.filename):
            return None
        return open(mapped.filename, "rb", buffering=0)
    except OSError:
        return None


def _mapped_path(pointer: int) -> str | None:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            fields = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(bound, 16) for bound in fields[0].split(b"-"))
            if low <= pointer < high:
                return os.fsdecode(fields[-1])
    return None


def write(array: NDArray[Any], file: IO[bytes]) -> None:
    """Write `array` in C order. A full file system fails a write, where a mapping would get SIGBUS."""
    free = shutil.disk_usage(_folder())
    if free.total and array.nbytes > free.free:  # A tmpfs with no limit gives its size as 0.
        raise _too_little(array.nbytes)
    available = min(each.available for each in host_memory(with_swap=True)) if _folder() == _SHM else None
    if available is not None and array.nbytes > available:
        raise OutOfMemoryError(
            f"cannot share {format_bytes(array.nbytes)}: only {format_bytes(available)} of memory is "
            "available for the copy. Save the array with np.save() and share np.load(path, mmap_mode='r'), "
            "which needs none."
        )
    try:
        _write_chunks(array, file)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
            raise
        file.truncate(0)
        raise _too_little(array.nbytes) from error


def _write_chunks(array: NDArray[Any], file: IO[bytes]) -> None:
    if array.flags.c_contiguous or array.nbytes <= _CHUNK:
        rest = as_bytes(np.ascontiguousarray(array)).data
        while rest:
            rest = rest[file.write(rest[:_CHUNK]) :]
    elif len(array) == 1:
        _write_chunks(array[0], file)
    else:
        _write_chunks(array[: len(array) // 2], file)
        _write_chunks(array[len(array) // 2 :], file)


def _too_little(nbytes: int) -> OutOfMemoryError:
    usage = shutil.disk_usage(_folder())
    fix = "Give it more shared memory (Docker: --shm-size)" if _folder() == _SHM else "Make room there"
    return OutOfMemoryError(
        f"cannot share {format_bytes(nbytes)}: {_folder()} has {format_bytes(usage.free)} free of "
        f"{format_bytes(usage.total)}. {fix}, or save the array with np.save() and share "
        "np.load(path, mmap_mode='r'), which needs none."
    )

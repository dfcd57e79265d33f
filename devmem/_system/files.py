"""Files and pipes that another process has open too."""

from __future__ import annotations

import errno
import os
import sys
import time

_PATIENCE = 2.0 if sys.platform == "win32" else 0.0  # Seconds.


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """As `os.replace`. Windows refuses that while a reader or a virus scanner has the file open, so wait."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.005)


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because nobody reads any more. Windows calls that an invalid argument."""
    is_windows_way = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or is_windows_way

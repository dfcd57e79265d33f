"""Replaces a file that another process may be reading."""

from __future__ import annotations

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

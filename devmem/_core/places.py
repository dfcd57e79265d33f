"""Finds the source line that called devmem, at the cost of one frame and one cache slot."""

from __future__ import annotations

import os
import re
import sysconfig
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import capi
from .gate import COMPILED

if TYPE_CHECKING:
    from types import FrameType

# Whose file a frame is in, from the least to the most telling.
_OURS, _PLUMBING, _LIBRARY, _USERS = 0, 1, 2, 3
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = ("<frozen ", *[sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")])
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/](cupy|cupyx|pyopencl|)")
_SLOTS = 4096


class Place:
    """One call in the source. It keeps the code object, never the frame."""

    def __init__(self, frame: FrameType | None) -> None:
        self.code = frame.f_code if frame else None
        self.offset = frame.f_lasti if frame else 0
        self.file = frame.f_code.co_filename if frame else "<unknown>"
        self.line = (frame.f_lineno or 0) if frame else 0
        self.function = frame.f_code.co_name if frame else "<unknown>"
        self.key = (self.file, self.line, self.function)  # Shared by all the calls on one line.
        self.origin = _origin(self.file) if frame else _OURS
        self.tally: Any = None  # The ledger's row for the last allocation made here.
        self.countdown = 0  # Allocations until the ledger's observer is next told of one.

    def __str__(self) -> str:
        return describe(*self.key)


def _origin(file: str) -> int:
    if file.startswith(PACKAGE):
        return _OURS
    if installed := _INSTALLED.search(file):
        return _PLUMBING if installed[1] else _LIBRARY
    return _PLUMBING if file.startswith(_STANDARD) else _USERS


def is_users_file(file: str) -> bool:
    """Whether a file is outside devmem, the standard library and installed packages."""
    return _origin(file) == _USERS


def describe(file: str, line: int, function: str) -> str:
    """Write ``file:line in function``, relative to the working directory where that is shorter."""
    with suppress(OSError):  # The working directory was deleted.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line} in {function}"


class Places:
    def __init__(self) -> None:
        self._nowhere = Place(None)
        self._cache = [self._nowhere] * _SLOTS

    def caller(self, depth: int) -> Place:
        """The line that called devmem, which is at least `depth` frames above the one that asks."""
        if COMPILED:
            frame = capi.frame_above(0)
        else:
            try:
                frame = capi.frame_above(depth + 1)
            except ValueError:  # Called from C, with no Python code above.
                return self._nowhere
        if frame is not None:
            code, offset = capi.code_of(frame), capi.offset_of(frame)
            place: Place = self._cache[((capi.address(code) >> 4) + offset) & (_SLOTS - 1)]
            if place.code is code and place.offset == offset and place.origin != _OURS:
                return place
        return self._search(frame, _PLUMBING)

    def user(self) -> Place:
        """The nearest line outside the standard library and installed packages, or else the next best."""
        return self._search(capi.frame_above(0), _USERS)

    def _search(self, frame: Any, wanted: int) -> Place:
        fallback = self._nowhere
        while frame is not None:
            code, offset = capi.code_of(frame), capi.offset_of(frame)
            slot = ((capi.address(code) >> 4) + offset) & (_SLOTS - 1)
            place: Place = self._cache[slot]
            if place.code is not code or place.offset != offset:
                place = self._cache[slot] = Place(frame)
            if place.origin >= wanted:
                return place
            if place.origin > fallback.origin:
                fallback = place
            frame = capi.parent_of(frame)
        return fallback


places = Places()

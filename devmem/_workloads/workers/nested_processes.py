"""Lets a task hand the user's own functions and classes to processes that it starts with multiprocessing.

multiprocessing pickles a function by name, and its child finds one from the main script by running that
script again. A worker has never run the script, so the name means nothing there. These functions and classes
go by value instead, as the task itself came.
"""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from . import script_globals


def send_code_by_value() -> None:
    """Change multiprocessing's pickler in this process. Never call it in the user's own process."""
    # `ForkingPickler.register()` would not do: pickle ignores its table for functions and classes.
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]


def _reduce(pickler: ForkingPickler, value: object) -> Any:
    if not isinstance(value, FunctionType | type):
        return NotImplemented
    if value.__module__ != "__main__" and "<" not in value.__qualname__:  # As in <locals> and <lambda>.
        return NotImplemented
    file = io.BytesIO()
    _Pickler(file, pickler).dump(value)
    return _load, (file.getvalue(),)


class _Pickler(script_globals.Pickler):
    """Also takes the queues and pipes that a function refers to, which only multiprocessing can pickle."""

    def __init__(self, file: io.BytesIO, outer: ForkingPickler) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reducers = outer.dispatch_table

    def reducer_override(self, value: object) -> Any:
        reducer = self._reducers.get(type(value))
        return super().reducer_override(value) if reducer is None else reducer(value)


def _load(pickled: bytes) -> Any:
    send_code_by_value()  # The receiver may send an instance of this class back.
    return pickle.loads(pickled)

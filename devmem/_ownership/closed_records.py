"""Remembers what each record has disposed of, for as long as that record lives.

As a rule nothing is stored in the record, which may be frozen or a tuple, and whose copy is a new owner.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._core.ordering import releases
from .._core.weak import dropped_keys

# For each record's id, the objects that it has disposed of, by their ids.
_disposed: dict[int, dict[int, object]] = {}
# The records that take no weak reference. They are kept here so that no new record can get their id.
_kept: dict[int, object] = {}
_FEW = 8


def claim(record: object, value: object) -> bool:
    """Note that `record` disposes of `value`. Returns False if it has done so before."""
    if hasattr(type(record), "__del__") and hasattr(record, "__dict__"):
        # The collector clears weak references before it calls `__del__`, which may close the record again.
        held = [value]
        return vars(record).setdefault("_devmem_closed", {}).setdefault((id(record), id(value)), held) is held
    fresh: dict[int, object] = {}
    disposed = _disposed.setdefault(id(record), fresh)
    if disposed is fresh:
        _watch(record)
    entry = _weakly(value, disposed)
    return disposed.setdefault(id(value), entry) is entry


def _weakly(value: object, disposed: dict[int, object]) -> object:
    """The entry for `value`. It keeps a later object at the same address from being taken for this one.

    It is weak where it can be, as `value` may refer back to its record. Each call makes a new entry, which
    is how `claim` tells whether it was first.
    """
    key = id(value)
    try:
        return weakref.ref(value, lambda _: disposed.pop(key, None))
    except TypeError:
        return [value]


def _watch(record: Any) -> None:
    try:
        weakref.finalize(record, _forget, id(record)).atexit = False
    except TypeError:
        if len(_kept) <= _FEW or len(_kept).bit_count() == 1:
            _forget_dropped()
        _kept[id(record)] = record


def _forget(key: int) -> None:
    _disposed.pop(key, {}).clear()
    _kept.pop(key, None)


def _forget_dropped() -> None:
    for key in dropped_keys(_kept):
        _forget(key)


releases.collectors.append(_forget_dropped)  # A dropped record may be all that holds an array.

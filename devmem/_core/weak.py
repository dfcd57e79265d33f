"""Reads a weak dictionary while other threads may be adding to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from weakref import WeakValueDictionary

T = TypeVar("T")


def live_values(mapping: WeakValueDictionary[Any, T]) -> list[T]:
    """Unlike `values()`, it does not raise if the dictionary changes meanwhile."""
    return [value for weak in mapping.valuerefs() if (value := weak()) is not None]

"""Everything that a returned value can reach, and so everything that must outlive its scope."""

from __future__ import annotations

import gc
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.contexts.context import Context
from .._core.contexts.pool import Pool
from .._native.allocation import AllocationList, Allocator
from .._native.buffer import BufferBase

if TYPE_CHECKING:
    from collections.abc import Iterator

_NUMBERS_AND_NONE = frozenset({int, float, complex, bool, type(None)})
# These lead to a whole module or to devmem's own books, and not to what a value holds.
_DEAD_ENDS = (
    str, bytes, type, ModuleType, FrameType, TracebackType,
    BufferBase, Context, Pool, Allocator, AllocationList,
)  # fmt: skip


def reachable(root: object) -> Iterator[object]:
    """`root`, and what is in its items, attributes and closures at any depth. It runs no code of theirs."""
    stack, seen = [root], {}
    while stack:
        value = stack.pop()
        if type(value) not in _NUMBERS_AND_NONE and id(value) not in seen:
            seen[id(value)] = value
            yield value
            stack += _parts(value)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _DEAD_ENDS):
        return []
    if kind is FunctionType:  # Not its globals.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    parts = gc.get_referents(value)
    if issubclass(kind, np.ndarray):  # NumPy shows the collector neither of these.
        parts += [value.base, *(np.asarray(value).flat if value.dtype == object else ())]
    return parts

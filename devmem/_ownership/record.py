"""Records: ownership that follows the fields of users' own data structures."""

from __future__ import annotations

import dataclasses
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import ItemsView, KeysView, ValuesView
from types import GeneratorType, MappingProxyType, SimpleNamespace
from typing import Any, Self, TypeAlias

from .._core.contexts.pool import Pool
from .._native.buffer import BufferBase
from .annotations import BORROWED, OWNED, marked_fields
from .closed_records import claim
from .disposal import can_dispose, cannot_dispose, dispose

_SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})

# A value, and the record that owns it outright. With None in that place, only the buffers in it are owned.
Part: TypeAlias = tuple[object, object]


class Record:
    """A mixin that gives a dataclass or plain class `close()` and ``with``.

    The record owns the buffers in its fields, at any depth, except in fields annotated `Borrowed`. It also
    owns whatever is in its fields annotated `Owned`.

    Such a field may hold a list or dict. Each item gets one call of `close()`, `release()` or `free()`, or
    else of ``__exit__``, from each record. A scope that uses the item shares that call with the first record,
    and a PyOpenCL object gets one in all. In other fields no object's `close()` is called, not even a
    record's.

    Both marks count in the class's annotations, also as strings. They count on ``self.name: ...`` in a
    constructor if its source can be read, which it cannot under ``python -c`` or `exec`.
    """

    __slots__ = ()

    def close(self) -> None:
        """Close what this record owns, as `devmem.close` does."""
        close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


# Named types only: iterating over any Mapping or Sequence could read a file or download an array.
_BY_ATTRIBUTES = (Record, SimpleNamespace)
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, KeysView, ValuesView, ItemsView)


def close(*objects: object) -> None:
    """Close these buffers and pools, and the buffers and `Owned` fields in these objects, at any depth.

    It looks in dataclasses, attrs classes, named tuples, lists, tuples, sets, deques, dicts and their views,
    `SimpleNamespace` and records, last field first, and leaves out fields annotated `Borrowed`. One failure
    does not stop the rest: the first is raised at the end.

    A closed record that takes no weak reference, such as a named tuple, is kept until a later close or
    snapshot finds it dropped. In a reference cycle it stays.
    """
    errors: list[Exception] = []
    if any(isinstance(each, (GeneratorType, map, filter)) for each in objects):
        errors.append(TypeError("close() does not run an iterator. Unpack it: devmem.close(*buffers)."))
    stack: list[Part] = [(each, each if isinstance(each, Pool) else None) for each in objects]
    seen: dict[tuple[int, int], Part] = {}
    while stack:
        value, owner = part = stack.pop()
        if value is None or (type(value) in _SCALARS and owner is None) or (id(value), id(owner)) in seen:
            continue
        seen[id(value), id(owner)] = part
        try:
            _close_one(value, owner, stack)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _close_one(value: Any, owner: object, stack: list[Part]) -> None:
    """Close a buffer or an owned object, and put a container's parts on the stack."""
    if isinstance(value, BufferBase) or (owner is not None and isinstance(value, Pool)):
        value.close()
        return
    is_disposable = owner is not None and can_dispose(value)
    try:
        if is_disposable and claim(owner, value):
            dispose(value)
    finally:  # Also if that raises, as its buffers must still close.
        parts = _parts(value, None if is_disposable else owner)
        stack += parts or ()
    if owner is not None and not is_disposable and parts is None:
        raise cannot_dispose(value)


def _parts(value: Any, owner_of_items: object) -> list[Part] | None:
    """A container's items and a record's fields. None for anything else."""
    kind = type(value)
    fields: dict[str, object] | None = None
    items: list[Part] = []
    if issubclass(kind, _BY_ATTRIBUTES) or dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        fields = _attributes(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        fields = dict(zip(value._fields, value, strict=False))
    elif issubclass(kind, _MAPPINGS):
        items = [(key, None) for key in value]
        items += [(each, owner_of_items) for each in value.values()]
    elif issubclass(kind, _COLLECTIONS):
        items = [(each, owner_of_items) for each in value]
    elif fields is None:
        return None
    if fields:
        marks = marked_fields(kind)
        items += [
            (part, value if marks.get(name) == OWNED else None)
            for name, part in fields.items()
            if marks.get(name) != BORROWED
        ]
    return items


def _attributes(value: object) -> dict[str, object]:
    """What an instance stores, in its dict and its slots, read without running properties."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: part for each in parts if each for name, part in each.items()}

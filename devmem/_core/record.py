"""Records: ownership that follows the fields of users' own data structures."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import ItemsView, KeysView, ValuesView
from types import GeneratorType, MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar

from .buffer import Buffer

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

T = TypeVar("T")

Borrowed: TypeAlias = Annotated[T, "devmem.Borrowed"]
"""Marks a field whose buffers belong to someone else. To a type checker, ``Borrowed[T]`` is ``T``."""

_SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
_borrowed_fields: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


class Record:
    """A mixin that gives a dataclass or plain class `close()` and ``with``.

    The record owns the buffers in its fields, at any depth, except in fields annotated `Borrowed`.
    """

    __slots__ = ()

    def close(self) -> None:
        """Close the buffers that this record owns, as `devmem.close` does."""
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
    """Close the buffers in these objects, at any depth, except in fields annotated `Borrowed`.

    It looks in dataclasses, attrs classes, named tuples, lists, tuples, sets, dicts and records.
    One failure does not stop the rest: the first is raised at the end.
    """
    errors: list[Exception] = []
    if any(isinstance(each, (GeneratorType, map, filter)) for each in objects):
        errors.append(TypeError("close() does not run an iterator. Unpack it: devmem.close(*buffers)."))
    for leaf in walk(objects, borrowed=False, errors=errors):
        if isinstance(leaf, Buffer):
            try:
                leaf.close()
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]


def walk(
    roots: Iterable[object], *, borrowed: bool, errors: list[Exception] | None = None
) -> Iterator[object]:
    """Yield each thing in `roots` that is not a container, last field first. Depth costs no stack."""
    stack, seen = list(roots), {}
    while stack:
        value = stack.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            is_container = _push_parts(value, borrowed, stack)
        except Exception as error:
            if errors is None:
                raise
            errors.append(error)
        else:
            if not is_container:
                yield value


def _push_parts(value: Any, borrowed: bool, stack: list[object]) -> bool:
    kind = type(value)
    fields: dict[str, object] | None = None
    if issubclass(kind, _BY_ATTRIBUTES) or dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        fields = _attributes(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        fields = dict(zip(value._fields, value, strict=False))
    elif issubclass(kind, _MAPPINGS):
        stack += [*value, *value.values()]
    elif issubclass(kind, _COLLECTIONS):
        stack += value
    elif fields is None:
        return False
    if fields:
        skipped = () if borrowed else _borrowed(kind)
        stack += [part for name, part in fields.items() if name not in skipped]
    return True


def _attributes(value: object) -> dict[str, object]:
    """What an instance stores, in its dict and its slots, read without running properties."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: part for each in parts if each for name, part in each.items()}


def _borrowed(kind: type) -> frozenset[str]:
    if kind not in _borrowed_fields:
        marks = {}
        for base in reversed(kind.__mro__):
            names = getattr(sys.modules.get(base.__module__), "__dict__", {})
            for field, annotation in _annotations(base).items():
                marks[field] = _mentions_borrowed(annotation, names, set())
        _borrowed_fields[kind] = frozenset(field for field, mark in marks.items() if mark)
    return _borrowed_fields[kind]


def _annotations(kind: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(kind, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(kind)


def _mentions_borrowed(annotation: object, names: dict[str, Any], tried: set[str]) -> bool:
    """Reads the annotation as text and follows the module's aliases, so nothing has to resolve."""
    annotation = getattr(annotation, "__value__", annotation)
    for dotted in _NAME.findall(annotation if isinstance(annotation, str) else repr(annotation)):
        first, *rest = dotted.split(".")
        if (rest or [first])[-1] == "Borrowed":
            return True
        if dotted not in tried and first in names:
            tried.add(dotted)
            target = names[first]
            for name in rest:
                target = getattr(target, name, None)
            is_alias = type(target).__module__ in ("typing", "types", "typing_extensions")
            if is_alias and _mentions_borrowed(target, names, tried):
                return True
    return False

"""`Borrowed` and `Owned`, and which fields of a class have them."""

from __future__ import annotations

import inspect
import re
import sys
import weakref
from typing import Annotated, Any, TypeAlias, TypeVar

T = TypeVar("T")

Borrowed: TypeAlias = Annotated[T, "devmem.Borrowed"]
"""Marks a field whose buffers belong to someone else. To a type checker, ``Borrowed[T]`` is ``T``."""

Owned: TypeAlias = Annotated[T, "devmem.Owned"]
"""Marks a field whose content is disposed of with its record. To a type checker, ``Owned[T]`` is ``T``."""

BORROWED, OWNED = "Borrowed", "Owned"

_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
_marks: weakref.WeakKeyDictionary[type, dict[str, str]] = weakref.WeakKeyDictionary()


def marked_fields(kind: type) -> dict[str, str]:
    """`BORROWED` or `OWNED`, for each field that has one. A field with both is borrowed."""
    if kind not in _marks:
        found = {}
        for base in reversed(kind.__mro__):
            names = getattr(sys.modules.get(base.__module__), "__dict__", {})
            for field, annotation in _annotations(base).items():
                found[field] = _marks_in(annotation, names, set())
        _marks[kind] = {
            field: BORROWED if BORROWED in marks else OWNED for field, marks in found.items() if marks
        }
    return _marks[kind]


def _annotations(kind: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(kind, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(kind)


def _marks_in(annotation: object, names: dict[str, Any], tried: set[str]) -> set[str]:
    """Reads the annotation as text and follows the module's aliases, so nothing has to resolve."""
    annotation = getattr(annotation, "__value__", annotation)
    text = annotation if isinstance(annotation, str) else repr(annotation)
    marks = set()
    for match in _NAME.finditer(text):
        dotted = match[0]
        first, *rest = dotted.split(".")
        target = names.get(first)
        for name in rest:
            target = getattr(target, name, None)
        if (rest or [first])[-1] == BORROWED:
            marks.add(BORROWED)
        # A class of the user's own that is called Owned is no mark. A name that does not resolve may have
        # been imported only for type checkers.
        elif dotted == "devmem.Owned" or (
            dotted == OWNED and target is None and text[match.end() :][:1] == "["
        ):
            marks.add(OWNED)
        elif dotted not in tried and type(target).__module__ in ("typing", "types", "typing_extensions"):
            tried.add(dotted)
            marks |= _marks_in(target, names, tried)
    return marks

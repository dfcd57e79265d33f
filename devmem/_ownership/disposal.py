"""How any object is disposed of: once, however many owners ask."""

from __future__ import annotations

import inspect
import itertools
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from .._core.ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Callable

Exit: TypeAlias = "Callable[[Any, Any, Any], object]"  # It takes the arguments of `__exit__`.

SINGLETONS = frozenset({int, float, complex, bool, type(None)})  # Their identity says nothing.
_METHODS = ("close", "release", "free")
_ARRAY_CLASSES = {("cupy", "ndarray"), ("pyopencl.array", "Array")}
_MARK = "_devmem_disposed"

_order = itertools.count()
_disposed: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_pending: weakref.WeakValueDictionary[int, Resource] = weakref.WeakValueDictionary()  # By id of the value.
_without_owner: dict[int, Resource] = {}


class Resource:
    """An object that was given to `use`. `value` is what `use` returned for it.

    `serials` are those of the allocations that were made while it was being entered.
    """

    def __init__(self, given: object, value: object, on_exit: Exit, serials: range = range(0)) -> None:
        self.given = given
        self.value = value
        self.serials = serials
        self.age = (ledger.serial, 1 + next(_order))  # It sorts after the allocations made so far.
        self.was_handed_on = False
        self._on_exit: Exit | None = on_exit
        if type(value) not in SINGLETONS:
            _pending[id(value)] = self
            _set_disposed(value, False)

    def exit(self, kind: object, error: object, traceback: object) -> bool:
        """Dispose of it, unless that was done, and say whether it swallowed the error."""
        on_exit, self._on_exit = self._on_exit, None
        if on_exit is None:
            return False
        self._forget()
        _set_disposed(self.value, True)
        return bool(on_exit(kind, error, traceback))

    def replace_exit(self, on_exit: Exit) -> None:
        if self._on_exit is not None:
            self._on_exit = on_exit

    def hand_to_caller(self) -> None:
        """No scope owns it from here on."""
        if self.value is self.given:
            self._forget()
        elif self._on_exit is not None:
            # The caller has only the value. Dropping a generator's context manager would end its block.
            _without_owner[id(self.value)] = self

    def _forget(self) -> None:
        for table in (_pending, _without_owner):
            if table.get(id(self.value)) is self:
                table.pop(id(self.value), None)


def acquire(given: Any) -> Resource:
    """Enter a context manager, or find how to dispose of another object. Raises `TypeError` if it cannot."""
    if (handed_out := _without_owner.pop(id(given), None)) is not None:
        return handed_out
    kind = type(given)
    if hasattr(kind, "__enter__") and hasattr(kind, "__exit__"):
        first = ledger.serial + 1
        value = kind.__enter__(given)
        return Resource(given, value, given.__exit__, range(first, ledger.serial + 1))
    close = closer_of(given)
    if close is None:
        raise cannot_dispose(given)
    return _pending.get(id(given)) or Resource(given, given, as_exit(close))


def as_exit(close: Callable[[], object]) -> Exit:
    """`close` as an `__exit__` that never swallows an error, whatever `close` returns."""

    def on_exit(kind: object, error: object, traceback: object) -> None:
        close()

    return on_exit


def dispose(value: Any) -> bool:
    """Dispose of the content of an `Owned` field, unless that was done. Returns False if there is no way."""
    if (resource := _pending.get(id(value))) is not None:
        resource.exit(None, None, None)
        return True
    close = closer_of(value)
    if close is None and not hasattr(type(value), "__exit__"):
        return False
    if not _is_disposed(value):
        _set_disposed(value, True)  # First, as its close() may lead back here.
        if close is None:
            value.__exit__(None, None, None)
        else:
            close()
    return True


def closer_of(value: object) -> Callable[[], object] | None:
    if not isinstance(value, type):
        for name in _METHODS:
            method: Callable[[], object] | None = getattr(value, name, None)
            if callable(method) and not inspect.iscoroutinefunction(method):
                return method
    return None


def cannot_dispose(value: object) -> TypeError:
    if any((base.__module__, base.__name__) in _ARRAY_CLASSES for base in type(value).__mro__):
        return TypeError(
            "a CuPy or PyOpenCL array cannot be disposed of: its memory goes with its last reference. "
            "Just drop it, or allocate a Buffer and compute with its .array."
        )
    what = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
    return TypeError(
        f"cannot dispose of {what}. It must be a context manager, or an object with a close(), release() "
        "or free() method that needs no await."
    )


# PyOpenCL raises for a second release(), so devmem remembers what it has disposed of. PyOpenCL's objects take
# no weak reference, but they do take attributes.


def _set_disposed(value: object, is_disposed: bool) -> None:
    if not is_disposed:
        _disposed.pop(id(value), None)
        if _is_disposed(value):
            del vars(value)[_MARK]
        return
    try:
        _disposed[id(value)] = value
    except TypeError:
        with suppress(TypeError):
            vars(value)[_MARK] = True


def _is_disposed(value: object) -> bool:
    return id(value) in _disposed or _MARK in getattr(value, "__dict__", ())

"""Scopes: ownership of whatever a block of code allocates or is given."""

from __future__ import annotations

import functools
import inspect
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

from .._core.contexts.context import Context
from .._core.contexts.pool import Pool
from .._core.ledger import ledger
from .._core.sanitizer import damage
from .._native.allocation import Allocation, Keepalive, RevocableHandle
from .._native.buffer import BufferBase
from .._native.current import ScopeEntry, current_entry, innermost_entry
from .._native.interrupts import finishing
from .annotations import CONSTRUCTORS
from .disposal import Resource, as_exit, has_identity, resource_for
from .reach import reachable

if TYPE_CHECKING:
    from collections.abc import Callable

    from .._native.sites import CallSite

T = TypeVar("T")
F = TypeVar("F", bound="Callable[..., Any]")


class Scope:
    """Owns the buffers that one thread or task allocates inside its ``with`` block. See `scope`."""

    def __init__(self) -> None:
        self._entry: ScopeEntry[Resource] | None = None

    def __enter__(self) -> Self:
        if self._entry is not None:
            raise RuntimeError("this scope is already entered. Call devmem.scope() for each `with` block.")
        try:
            self._entry = ScopeEntry()
            innermost_entry.set(self._entry)
            return self
        except BaseException:  # After Ctrl-C here, nothing else would exit it.
            self.__exit__(None, None, None)
            raise

    @finishing
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        entry = self._entry
        if entry is None:
            return None
        is_done = True
        try:
            entry.open = False
            return _close_all(entry, kind, error, traceback)
        except KeyboardInterrupt:
            is_done = False  # `finishing` calls again for the rest.
            raise
        finally:
            innermost_entry.set(current_entry())
            if is_done:
                self._entry = None
                entry.resources.clear()
                entry.by_value.clear()

    @overload
    def use(self, obj: AbstractContextManager[T]) -> T: ...
    @overload
    def use(self, obj: T) -> T: ...
    def use(self, obj: object) -> object:
        """As `devmem.use`, for this scope."""
        return _give(obj, self._entered("use"))

    def keep(self, value: T) -> T:
        """Hand on the buffers and used objects that `value` holds, and return `value`.

        They go to the enclosing scope, or else to you. It looks at any depth, in containers, attributes and
        closures. A view, an array or a handle stands for its buffer. A used object is found only by the value
        that `use` returned.
        """
        entry = self._entered("keep")
        heir = None if entry.parent is None else entry.parent.nearest_open()
        bases_of_views = []
        for part in reachable(value):
            if not entry and not entry.by_value:
                break
            for resource in entry.by_value.pop(id(part), ()):
                _hand_on(resource, entry, heir)
            allocation = _allocation_of(part)
            if allocation is not None and allocation.scope is entry:
                if heir is None and isinstance(part, BufferBase) and part._is_view:
                    bases_of_views.append(allocation)
                else:
                    allocation.move_to(heir)
        for allocation in bases_of_views:
            if allocation.scope is entry:
                allocation.leave_to_views()
        return value

    def _entered(self, method: str) -> ScopeEntry[Resource]:
        if self._entry is None or not self._entry.open:
            raise RuntimeError(f"{method}() works inside the scope's `with` block.")
        return self._entry


def _close_all(entry: ScopeEntry[Resource], kind: Any, error: Any, traceback: Any) -> bool | None:
    site = ledger.sites.caller()
    allocations = sorted(entry.allocations(), key=lambda each: -each.serial)
    was_swallowed = None
    if entry.resources:
        was_swallowed = _exit_stack(entry, site).__exit__(kind, error, traceback)
    else:
        for allocation in allocations:
            _close_if_owned(allocation, entry, site)
    damage.raise_any([found for each in allocations if (guards := each.guards) for found in guards.found])
    return was_swallowed


def _close_if_owned(allocation: Allocation, entry: ScopeEntry[Resource], site: CallSite) -> None:
    if allocation.scope is entry:
        allocation.close(site)


def _exit_stack(entry: ScopeEntry[Resource], site: CallSite) -> ExitStack:
    """The scope's buffers and used objects together, with the newest on top."""
    owned: list[Allocation | Resource] = [*entry.allocations(), *entry.resources]
    stack = ExitStack()
    for each in sorted(owned, key=lambda each: each.age if isinstance(each, Resource) else (each.serial, 0)):
        if isinstance(each, Resource):
            stack.push(each.exit)
        else:
            stack.callback(_close_if_owned, each, entry, site)
    return stack


def _allocation_of(part: Any) -> Allocation | None:
    if issubclass(type(part), BufferBase):
        return cast("BufferBase", part)._allocation
    return part.allocation if type(part) in (Keepalive, RevocableHandle) else ledger.allocation_under(part)


def _give(obj: object, entry: ScopeEntry[Resource]) -> object:
    if isinstance(obj, BufferBase) and not obj._is_view:
        # The scope owns it as if it had allocated it, so that `detach()` works.
        obj.__enter__()._allocation.move_to(entry)
        return obj
    resource = resource_for(obj)
    if resource.on_exit is None:
        _enter(resource, entry)
    _add(resource, entry)
    return resource.value


def _enter(resource: Resource, entry: ScopeEntry[Resource]) -> None:
    # The scope has it before it is entered, so that Ctrl-C cannot come between the two.
    before = ledger.serial
    entry.resources[resource] = None
    try:
        resource.enter(resource.given)
    finally:
        if resource.on_exit is None:
            del entry.resources[resource]
    resource.allocations = entry.made_after(before)
    resource.register()


def _add(resource: Resource, entry: ScopeEntry[Resource]) -> None:
    entry.resources[resource] = None
    if has_identity(resource.value):
        entry.by_value.setdefault(id(resource.value), {})[resource] = None


def _hand_on(resource: Resource, entry: ScopeEntry[Resource], heir: ScopeEntry[Resource] | None) -> None:
    given = resource.given
    is_default_pool = isinstance(given, Pool) and given._running is None
    if isinstance(given, Context) or is_default_pool:
        return  # Being current is all that those two do, and that ends with this scope.
    if isinstance(given, Pool) and not resource.was_handed_on:
        # The pool lives on, but must not stay current in the caller.
        leaving = Resource(None, given._leave)
        leaving.age, entry.resources[leaving] = resource.age, None
        resource.on_exit = resource.on_exit and as_exit(given.close)
    if resource.value is not given:
        # What a context manager allocated to make its value must last until it exits.
        for allocation in resource.allocations:
            if allocation.scope is entry:
                allocation.move_to(heir)
    resource.was_handed_on = True
    if heir is None:
        resource.hand_to_caller()
    else:
        _add(resource, heir)
    del entry.resources[resource]


def scope() -> Scope:
    """A ``with`` block that closes, newest first, the buffers allocated inside and what `use` was given.

    It holds buffers weakly, so a temporary that is dropped inside is returned at once, with no warning.
    `Scope.keep` and `Buffer.detach` take a buffer out.
    """
    return Scope()


@overload
def use(obj: AbstractContextManager[T]) -> T: ...
@overload
def use(obj: T) -> T: ...
def use(obj: object) -> object:
    """Give `obj` to the current scope, which disposes of it when it ends.

    A context manager is entered, and what it gives is returned. Any other object is returned as it is, and
    later gets a call of `close()`, `release()` or `free()`, whichever of those it has first. Raises
    `TypeError` if it has none, and `RuntimeError` if there is no scope.

    `Scope.keep` hands it on by the returned value. With no outer scope it is then yours to close, or to give
    to `use` or an `Owned` field, which exits its manager. A manager that gave None, a number, a string,
    bytes, an enum member or ``()`` always exits with its scope, as unrelated code shares those values. A kept
    `Pool` stays open, but is no longer current. `release_all()` leaves used objects to their scope.
    """
    entry = current_entry()
    if entry is None:
        raise RuntimeError(
            "use() needs a scope, and this thread or task is in none. Call it in a @devmem.scoped function, "
            "or inside `with devmem.scope():`."
        )
    return _give(obj, entry)


def scoped(function: F) -> F:
    """Run a function or coroutine function in a scope. The caller owns what the result holds.

    On ``__init__`` or ``__post_init__``, it keeps what ``self`` holds. Raises `TypeError` for a generator
    function.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return cast("F", type(function)(scoped(function.__func__)))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"@scoped cannot wrap the generator {getattr(function, '__name__', function)}: across a `yield`, "
            "the scope would own the consumer's buffers. Put a scope around the code between yields."
        )
    is_constructor = getattr(function, "__name__", None) in CONSTRUCTORS

    async def finish(pending: Any) -> Any:
        with Scope() as current:
            return current.keep(await pending)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return await finish(function(*args, **kwargs))

    def run(*args: Any, **kwargs: Any) -> Any:
        result = None  # A used context manager may swallow an error.
        with Scope() as current:
            result = function(*args, **kwargs)
            current.keep(args[:1] if is_constructor else result)
        # A coroutine function behind another decorator does not look like one.
        return finish(result) if inspect.iscoroutine(result) else result

    return cast("F", functools.wraps(function)(run_async if inspect.iscoroutinefunction(function) else run))

"""Scopes: ownership of whatever a block of code allocates."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from .buffer import Buffer
from .owner import Capture, captures, current_capture
from .places import places
from .record import walk

if TYPE_CHECKING:
    from collections.abc import Callable

T = TypeVar("T")
F = TypeVar("F", bound="Callable[..., Any]")


class Scope:
    """Owns the buffers that one thread or task allocates inside its ``with`` block. See `scope`."""

    def __init__(self) -> None:
        self._capture: Capture | None = None

    def __enter__(self) -> Self:
        if self._capture is not None:
            raise RuntimeError("this scope is already entered. Call devmem.scope() for each `with` block.")
        self._capture = Capture()
        captures.set(self._capture)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        capture.open = False
        place = places.caller(1)
        try:
            for lease in sorted(capture.leases.copy(), key=lambda lease: -lease.serial):
                if lease.scope is capture.leases:
                    lease.close(place)
        finally:
            captures.set(current_capture())

    def keep(self, value: T) -> T:
        """Hand this scope's buffers in `value` to the enclosing scope, or else to you, and return `value`.

        It looks where `devmem.close` looks, and in borrowed fields. An array stands for its buffer.
        """
        capture = self._capture
        if capture is None:
            raise RuntimeError("keep() works inside the scope's `with` block.")
        parent = capture.parent and capture.parent.nearest_open()
        devices = {type(lease.heap.device): lease.heap.device for lease in capture.leases.copy()}
        for leaf in walk([value] if devices else [], borrowed=True):
            found = (
                [leaf._lease] if isinstance(leaf, Buffer) else [d.lease_of(leaf) for d in devices.values()]
            )
            for lease in found:
                if lease is not None and lease.scope is capture.leases:
                    lease.move_to(parent.leases if parent else None)
        return value


def scope() -> Scope:
    """A ``with`` block that closes, newest first, the buffers allocated inside that are still open.

    It holds them weakly, so a temporary that is dropped inside is returned at once, with no warning.
    `Scope.keep` and `Buffer.detach` take a buffer out.
    """
    return Scope()


def scoped(function: F) -> F:
    """Run a function or coroutine function in a scope. The caller owns the buffers that it returns.

    Raises `TypeError` for a generator function.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return cast("F", type(function)(scoped(function.__func__)))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"@scoped cannot wrap the generator {getattr(function, '__name__', function)}: across a `yield`, "
            "the scope would capture the consumer's buffers. Put a scope around the code between yields."
        )

    async def finish(pending: Any) -> Any:
        with Scope() as current:
            return current.keep(await pending)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return await finish(function(*args, **kwargs))

    def run(*args: Any, **kwargs: Any) -> Any:
        with Scope() as current:
            result = current.keep(function(*args, **kwargs))
        # A coroutine function behind another decorator does not look like one.
        return finish(result) if inspect.iscoroutine(result) else result

    return cast("F", functools.wraps(function)(run_async if inspect.iscoroutinefunction(function) else run))

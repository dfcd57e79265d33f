"""What pools and contexts share: the three ways to allocate, and being current inside a ``with``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from .buffer import make, make_copy, make_zeros

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from .arena import Arena
    from .buffer import Buffer, T
    from .context import Context
    from .sizes import Shape


class Entry(NamedTuple):
    source: Source
    arena: Arena  # Where it allocates, until that closes.
    guard: AbstractContextManager[object]  # Keeps the library's current device in step.
    origin: Any  # The argument for `context()` that stands for the same place after `release_all()`.


# The pools and contexts entered by this thread or task, innermost last.
entered: ContextVar[tuple[Entry, ...]] = ContextVar("devmem_sources", default=())


class Source(ABC):
    @abstractmethod
    def _has_successor(self) -> bool:
        """Whether it is closed, and what `context()` now gives may serve in its place."""

    @abstractmethod
    def _context(self) -> Context: ...

    @abstractmethod
    def _open_arena(self) -> Arena:
        """Where this allocates. If closed, the arena refuses."""

    def _push(self) -> None:
        self._context()._check_open()
        arena = self._open_arena()
        arena.supply.check_open()
        device = arena.heap.device
        origin = device.lane().queue if device.adopted else device.info.id
        entry = Entry(self, arena, device.activate(), origin)
        entry.guard.__enter__()
        entered.set((*entered.get(), entry))

    def _pop(self, error: object) -> None:
        stack = entered.get()
        # Generators can leave their blocks in any order.
        for index in reversed(range(len(stack))):
            if stack[index].source is self:
                entered.set(stack[:index] + stack[index + 1 :])
                try:
                    stack[index].guard.__exit__(None, None, None)
                except Exception:
                    if error is None:  # A broken driver must not hide the error that broke it.
                        raise
                return

    @overload
    def alloc(self, shape: Shape, *, queue: Any = ..., label: str | None = ...) -> Buffer[np.uint8]: ...
    @overload
    def alloc(
        self, shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def alloc(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def alloc(
        self, shape: Shape, dtype: DTypeLike = np.uint8, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.alloc`, from here. A `queue` of another native context raises `ValueError`."""
        return make(self._open_arena(), shape, dtype, queue, label)

    @overload
    def zeros(
        self, shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def zeros(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def zeros(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.zeros`, from here. A `queue` of another native context raises `ValueError`."""
        return make_zeros(self._open_arena(), shape, dtype, queue, label)

    @overload
    def to_device(
        self, host: NDArray[T], dtype: None = ..., *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def to_device(
        self, host: ArrayLike, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def to_device(
        self, host: ArrayLike, dtype: DTypeLike | None = ..., *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def to_device(
        self, host: ArrayLike, dtype: DTypeLike | None = None, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.to_device`, from here. A `queue` of another native context raises `ValueError`."""
        return make_copy(self._open_arena(), host, dtype, queue, label)

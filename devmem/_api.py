# cython: binding=True
"""`alloc`, `zeros` and `to_device` on the current pool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ._core import capi
from ._core.buffer import Buffer, make_copy, make_zeros
from ._core.gate import gate
from ._core.source import entered
from ._registry import current_arena, shortcut

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._core.arena import Arena
    from ._core.buffer import T
    from ._core.sizes import Shape


def _blank() -> Buffer[Any]:
    return capi.instance_of(Buffer)


def _arena(queue: Any) -> Arena:
    """`current_arena`, without a search where the last answer still holds."""
    stack = capi.value_of(entered)
    arena: Arena | None
    if stack:
        arena = stack[-1].arena
    else:
        arena = shortcut.arena if queue is None else shortcut.by_queue.get(capi.address(queue))
    if arena is None or gate.forked or not arena.is_current():
        return current_arena(queue)
    return arena if queue is None or arena.checked_lane(queue) is not None else current_arena(queue)


@overload
def alloc(shape: Shape, *, queue: Any = ..., label: str | None = ...) -> Buffer[np.uint8]: ...
@overload
def alloc(
    shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def alloc(shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...) -> Buffer[Any]: ...
def alloc(
    shape: Shape, dtype: DTypeLike = np.uint8, *, queue: Any = None, label: str | None = None
) -> Buffer[Any]:
    """An uninitialised buffer from the current pool; ``alloc(n)`` is n bytes.

    You own it, or the enclosing scope does. `queue` is the OpenCL queue or CUDA stream to use it on; one
    from another native context is adopted. `label` names it in reports. Raises `InvalidSizeError`,
    `OutOfMemoryError`, `NoDeviceError`, and `TypeError` for a float size or an object dtype.
    """
    arena = _arena(queue)
    buffer = _blank()
    buffer._start(arena, shape, dtype, queue, label)
    return buffer


@overload
def zeros(
    shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def zeros(shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...) -> Buffer[Any]: ...
def zeros(shape: Shape, dtype: DTypeLike, *, queue: Any = None, label: str | None = None) -> Buffer[Any]:
    """A zero-filled buffer. It is owned, and it raises, as with `alloc`."""
    return make_zeros(_arena(queue), shape, dtype, queue, label)


@overload
def to_device(
    host: NDArray[T], dtype: None = ..., *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def to_device(
    host: ArrayLike, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def to_device(
    host: ArrayLike, dtype: DTypeLike | None = ..., *, queue: Any = ..., label: str | None = ...
) -> Buffer[Any]: ...
def to_device(
    host: ArrayLike, dtype: DTypeLike | None = None, *, queue: Any = None, label: str | None = None
) -> Buffer[Any]:
    """A copy of any array-like, in C order and native byte order, converted to `dtype` if one is given.

    It is owned, and it raises, as with `alloc`.
    """
    return make_copy(_arena(queue), host, dtype, queue, label)

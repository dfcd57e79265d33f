"""The lifetime half of `Buffer`: opening, ``with`` and `close`."""

from __future__ import annotations

import asyncio
import math
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import capi
from .errors import OutOfMemoryError
from .gate import COMPILED
from .lease import Lease
from .places import places
from .sizes import layout

try:
    import cython
except ImportError:
    from . import capi as cython

if TYPE_CHECKING:
    from .arena import Arena

_PLAIN_COUNT = (1 << 30) - 1  # Needs no checks whatever the number type, and compares fast.
_BYTE = np.uint8
_BYTE_ROW = (np.dtype(_BYTE), 1)
# The dtype and item size of each number type, by its class, its names and the class of its dtype.
_NUMBERS: dict[object, tuple[np.dtype[Any], int]] = {
    key: (np.dtype(key if type(key) is str else kind), kind.itemsize)
    for kind in map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
    for key in (kind.type, kind.name, kind.str[1:], type(kind))
}
_alive, _dead = object, type(None)  # Called, they answer as a live and a dead weak reference do.
_running_loop = asyncio._get_running_loop


def _plain_number(dtype: Any) -> tuple[np.dtype[Any], int] | None:
    """The dtype and item size of a native number type. None leaves it to `layout`."""
    if dtype is _BYTE:
        return _BYTE_ROW
    if type(dtype) is type or type(dtype) is str:
        return _NUMBERS.get(dtype)
    row = _NUMBERS.get(type(dtype))
    return row if row is not None and row[0] is dtype else None


def _plain_count(shape: Any) -> int:
    """The elements in a modest shape of Python integers. -1 leaves it to `layout`."""
    if type(shape) is not tuple:
        return shape if type(shape) is int and 0 <= shape <= _PLAIN_COUNT else -1
    count = 1
    for dim in shape:
        length = _plain_count(dim) if type(dim) is int else -1
        count *= length
        if length < 0 or count > _PLAIN_COUNT:
            return -1
    return count


def _current_task() -> object:
    loop = _running_loop()
    return None if loop is None else asyncio.current_task(loop)


class Capture:
    """One entry into a scope. Other tasks and threads inherit context variables, but not captures."""

    def __init__(self) -> None:
        self.leases: dict[Lease, None] = {}
        self.open = True
        self.parent = current_capture()
        self._thread = get_ident()
        self._task = _current_task()

    def nearest_open(self) -> Capture | None:
        capture: Capture | None = self
        while capture is not None and not capture.open:
            capture = capture.parent
        return capture

    def is_mine(self) -> bool:
        # A scope entered outside any task does not capture the tasks of a loop that runs inside it.
        return self._thread == get_ident() and self._task is _current_task()


captures: ContextVar[Capture | None] = ContextVar("devmem_scope", default=None)
_captures = captures  # Compiled, a C variable.


def current_capture() -> Capture | None:
    capture = capi.value_of(_captures)
    if capture is not None:
        capture = capture.nearest_open()
    return capture if capture is not None and capture.is_mine() else None


@cython.no_gc_clear  # The destructor needs the lease.
@cython.cclass
class Owner:
    __slots__ = ("__weakref__", "_arena", "_dtype", "_lease", "_shape")

    def _start(self, arena: Arena, shape: Any, dtype: Any, queue: Any, label: str | None) -> None:
        row, count = _plain_number(dtype), _plain_count(shape)
        if row is not None and count >= 0:
            element, nbytes = row
            nbytes *= count
        else:
            shape, element, nbytes = layout(shape, dtype)
        if label is not None and type(label) is not str:
            if not isinstance(label, str):
                raise TypeError(f"label must be a string, not {type(label).__name__}.")
            label = str.__str__(label)
        lane = arena.lane(queue)
        lease = Lease.__new__(Lease) if COMPILED else Lease()
        lease.start(arena.heap, lane, nbytes, places.caller(2), label)
        # Interpreted, `__del__` would run for closed buffers too, and swallow any Ctrl-C that fell in it.
        lease.owner = _alive if COMPILED else capi.weak(self, lease)
        self._arena = arena
        self._lease = lease
        self._shape = shape
        self._dtype = element
        arena.take(lease, lane, OutOfMemoryError)
        if capi.value_of(_captures) is not None:
            capture = current_capture()
            if capture is not None and lease.owner is not None:
                lease.move_to(capture.leases)

    def _open(self, arena: Arena, shape: Any, dtype: Any, queue: Any, label: str | None) -> None:
        """`_start` for plain modules, which cannot see it once it is compiled."""
        self._start(arena, shape, dtype, queue, label)

    def __dealloc__(self) -> None:
        """Cython's destructor, in place of the weak reference."""
        if self._lease is not None and self._lease.owner is not None:
            self._lease.owner = _dead
            self._lease.finalize()

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        shape = self._shape
        return shape if type(shape) is tuple else (shape,)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def close(self) -> None:
        """Return the memory to its pool, without waiting for the device. Closing twice does nothing.

        Handles and CuPy arrays taken earlier keep the memory, as *retained*, until the last one goes.
        OpenCL arrays raise `ReleasedError` from now on.
        """
        self._lease.close(places.caller(1))

    def __enter__(self) -> Self:
        self._lease.check()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lease.close(places.caller(1))

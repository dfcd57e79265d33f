"""The public face of a pool."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, ClassVar, Self

from .gate import gate
from .sizes import parse_size
from .source import Source
from .supply import trim_heaps

if TYPE_CHECKING:
    from collections.abc import Callable

    from .arena import Arena
    from .context import Context
    from .sizes import Size


class Pool(Source):
    """Device memory that is kept for reuse, under an optional limit.

    `context` defaults to the current one. ``with pool:`` makes the pool current. On exit, unless it is a
    context's default pool, it closes its buffers and gives its memory back to the driver.
    Raises `InvalidSizeError` for a bad `limit`, and `ReleasedError` for a closed context.
    """

    _find_context: ClassVar[Callable[[Any], Context]]  # The registry's `context()`.

    def __init__(self, context: Context | None = None, *, limit: Size | None = None) -> None:
        self._arena = Pool._find_context(context)._new_arena(limit, "limit")
        self._is_default = False
        self._entries: list[None] = []
        # Nobody can allocate from a dropped pool, so what it caches would be lost.
        weakref.finalize(self, self._arena.stop_caching, False).atexit = False

    @classmethod
    def _default(cls, arena: Arena) -> Self:
        pool = cls.__new__(cls)
        pool._arena, pool._is_default, pool._entries = arena, True, []
        return pool

    def _context(self) -> Context:
        context: Context = self._arena.context
        return context

    def _has_successor(self) -> bool:
        # Inside its `with` block, serving from elsewhere would drop its limit. A task may outlive the block.
        return self.closed and (self._is_default or not self._entries)

    def _open_arena(self) -> Arena:
        return self._arena

    @property
    def limit(self) -> int:
        """The most bytes that the pool may reserve.

        Set it to bytes, to a string such as ``"512MiB"`` or ``"50%"``, or to None for the device's size.
        Lowering it gives cached memory back and leaves open buffers alone.
        """
        return self._arena.heap.limit

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        self._arena.supply.check_open()
        heap = self._arena.heap
        heap.limit = read_limit(limit, "limit", heap.account.capacity)
        if heap.reserved > heap.limit:
            self.trim()

    @property
    def closed(self) -> bool:
        """Whether the pool was closed. Allocating from it then raises `ReleasedError`."""
        return self._arena.closed

    @property
    def allocator(self) -> Callable[[int], Any]:
        """The pool as PyOpenCL's ``allocator=`` or as the argument of CuPy's ``set_allocator``.

        The arrays own their memory and never count as leaked. For another device, or once the pool
        has closed, the default pool serves. Its `OutOfMemoryError` is also the library's own.
        """
        return self._context()._allocator(self._arena, None)

    def trim(self) -> int:
        """Give every idle segment back to the driver, and return their bytes."""
        return trim_heaps([self._arena.heap])

    def close(self) -> None:
        """Close the pool's buffers and give its memory back. Closing twice does nothing.

        Memory under a handle or a library's array is retained, and goes back when that goes.
        """
        self._arena.close()
        if not gate.forked:
            self._arena.supply.await_departures()

    def __enter__(self) -> Self:
        self._push()
        self._entries.append(None)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._pop(error)
        finally:
            self._entries.pop()
            if not self._entries and not self._is_default:
                self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Pool on {self._arena.heap.account.id}>"


def read_limit(limit: Size | None, name: str, capacity: int) -> int:
    return capacity if limit is None else parse_size(limit, name, total=capacity)

"""The public face of a pool."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Self

from ..._native.interrupts import finishing
from ..ledger import ledger
from ..pools.refill import trim_pools
from ..sanitizer import damage
from ..sizes import read_limit
from .allocating import Allocating
from .context import enter, leave
from .registry import Registry

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..sizes import Size
    from .context import Context, ContextPool


class Pool(Allocating):
    """Device memory that is kept for reuse, under an optional limit.

    `context` defaults to the current one. ``with pool:`` makes the pool current. On exit, unless it is a
    context's default pool, it closes its buffers and gives its memory back to the driver.
    Raises `InvalidSizeError` for a bad `limit`, and `ReleasedError` for a closed context.
    """

    def __init__(self, context: Context | None = None, *, limit: Size | None = None) -> None:
        self._inner = registry.context(context)._new_pool(limit, is_default=False)
        # Nobody can allocate from a dropped pool, so what it caches would be lost.
        weakref.finalize(self, self._inner.stop_caching).atexit = False

    @classmethod
    def _over(cls, inner: ContextPool) -> Self:
        pool = cls.__new__(cls)
        pool._inner = inner
        return pool

    def _open_pool(self) -> ContextPool:
        return self._inner

    @property
    def limit(self) -> int:
        """The most bytes that the pool may reserve.

        Set it to bytes, to a string such as ``"512MiB"`` or ``"50%"``, or to None for the device's size.
        Lowering it gives cached memory back and leaves open buffers alone.
        """
        return self._inner.limit

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        inner = self._inner
        inner.check_open()
        inner.set_limit(read_limit(limit, "limit", inner.account.capacity))
        if inner.reserved > inner.limit:
            self.trim()

    @property
    def closed(self) -> bool:
        """Whether the pool was closed. Allocating from it then raises `ReleasedError`."""
        return self._inner.closed

    @property
    def allocator(self) -> Callable[[int], Any]:
        """The pool as PyOpenCL's ``allocator=`` or as the argument of CuPy's ``set_allocator``.

        The arrays own their memory and never count as leaked. For another device, or once the pool
        has closed, the default pool serves. Its `OutOfMemoryError` is also the library's own.
        """
        return self._inner.allocator(None)

    def trim(self) -> int:
        """Give every idle segment back to the driver, and return their bytes."""
        return trim_pools([self._inner])

    def close(self) -> None:
        """Close the pool's buffers and give its memory back. Closing twice does nothing.

        Memory under a handle or a library's array is retained, and goes back when that goes.
        """
        self._inner.close()
        if not ledger.forked:
            self._inner.wait_for_frees()
            damage.raise_any(damage.unraised(self._inner.account) if self._inner.quarantine else ())

    def __enter__(self) -> Self:
        enter(self, self._inner)
        return self

    @finishing
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._leave(kind, error, traceback)
        finally:
            if not self._inner.entries and not self._inner.is_default:
                self.close()

    @finishing
    def _leave(self, kind: object, error: object, traceback: object) -> None:
        """Stop being current, and stay open."""
        if not leave(self, error) and self._inner.entries:
            self._inner.entries.pop()

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Pool on {self._inner.account.id}>"


# A `Pool` asks the registry for its context, and each context that the registry opens needs a `Pool`.
# Making the registry here, with the class as an argument, keeps that loop out of the imports.
registry = Registry(Pool._over)

"""The public face of a pool."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from ..._native.interrupts import finishing
from ..ledger import ledger
from ..pools import spilling, trimming
from ..pools.host_room import HostShortError
from ..pools.policy import set_limit
from ..sanitizer import damage
from ..sizes import read_limit
from .allocating import Allocating
from .context import enter, leave
from .registry import Registry

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..pools.policy import DevicePool
    from ..sizes import Size
    from .context import Context


class Pool(Allocating):
    """Device memory that is kept for reuse, under an optional limit.

    `context` defaults to the current one. ``with pool:`` makes the pool current. On exit, unless it is a
    context's default pool, it closes its buffers and gives its memory back to the driver.
    Raises `InvalidSizeError` for a bad `limit`, and `ReleasedError` for a closed context.

    With `spill`, it moves its least recently used buffers to host memory before it would run out. Each comes
    back when it is next used. One that has a live array or handle, or a transfer in flight, stays. So an
    integer address or a kernel's saved argument is good only while its handle lives.
    """

    def __init__(
        self, context: Context | None = None, *, limit: Size | None = None, spill: bool = False
    ) -> None:
        if spill not in (True, False):
            raise TypeError(f"spill must be True or False, not {spill!r}.")
        # Buffers keep only the inner pool alive, so that a dropped `Pool` is noticed.
        self._inner = registry.context(context)._new_pool(limit, is_default=False, spills=bool(spill))
        # The id of the `Entry` of each running `with` block, in any thread. None for a default pool, which
        # does not close when they end.
        self._running: set[int] | None = set()
        # Nobody can allocate from a dropped pool, so what it caches would be lost.
        weakref.finalize(self, trimming.stop_caching, self._inner).atexit = False

    @classmethod
    def _over(cls, inner: DevicePool) -> Self:
        pool = cls.__new__(cls)
        pool._inner, pool._running = inner, None
        return pool

    def _open_pool(self) -> DevicePool:
        return self._inner

    @property
    def limit(self) -> int:
        """The most bytes that the pool may reserve.

        Set it to bytes, to a string such as ``"512MiB"`` or ``"50%"``, or to None for the device's size.
        Lowering it gives cached memory back, and closes no buffer. A pool that spills does so, as far as it
        can.
        """
        return self._inner.limit

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        inner = self._inner
        trimming.check_open(inner)
        set_limit(inner, read_limit(limit, "limit", inner.policy.account.capacity))
        if inner.spills and inner.reserved > inner.limit:
            self.trim()  # What it frees need not be spilled.
            with suppress(HostShortError):
                spilling.spill(inner, inner.in_use - inner.allowance - inner.limit)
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
        context: Context = self._inner.owner
        return context._allocator(self._inner, None)

    def trim(self) -> int:
        """Give every idle segment back to the driver, and return their bytes."""
        return trimming.trim_pools([self._inner])

    def close(self) -> None:
        """Close the pool's buffers and give its memory back. Closing twice does nothing.

        Memory under a handle or a library's array is retained, and goes back when that goes.
        """
        trimming.close(self._inner)
        if not ledger.forked:
            policy = self._inner.policy
            trimming.wait_for_driver(policy.account)
            damage.raise_any(damage.unraised(policy.account) if policy.quarantine else ())

    def __enter__(self) -> Self:
        enter(self, self._inner, self._running)
        return self

    @finishing
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._leave(kind, error, traceback)
        finally:
            if self._running is not None and not self._running:
                self.close()

    @finishing
    def _leave(self, kind: object, error: object, traceback: object) -> None:
        """Stop being current, and stay open."""
        if not leave(self, error) and self._running:
            self._running.pop()

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Pool on {self._inner.policy.account.id}>"


# A `Pool` asks the registry for its context, and each context that the registry opens needs a `Pool`.
# Making the registry here, with the class as an argument, keeps that loop out of the imports.
registry = Registry(Pool._over)

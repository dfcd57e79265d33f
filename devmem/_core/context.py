"""One native context, with its default queue and its pools."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any, Self

from .arena import Allocator, Arena
from .departures import outstanding
from .errors import ReleasedError
from .gate import gate
from .leaks import logger
from .ledger import ledger
from .pool import Pool, read_limit
from .source import Source

if TYPE_CHECKING:
    from collections.abc import Callable

    from .backend import Device, DeviceInfo, Lane
    from .sizes import Size


class Context(Source):
    """A device and its native context, made and owned by `devmem.context()`.

    ``with context:`` makes it current (CuPy's device too) and tears nothing down. After `close()` or
    `release_all()`, members other than `backend`, `device` and `closed` raise `ReleasedError`.
    """

    def __init__(self) -> None:
        raise TypeError("a Context is made by devmem.context().")

    @classmethod
    def _over(cls, device: Device, on_close: Callable[[Context], None]) -> Self:
        self = cls.__new__(cls)
        self._start(device, on_close)
        return self

    def _start(self, device: Device, on_close: Callable[[Context], None]) -> None:
        self._device = device
        self._on_close = on_close
        self._closed = False
        self._account = ledger.account(device.info.id, device.info.total_bytes, device.meter)
        self._arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()
        self._pool = self._default_pool()
        self._account.contexts[id(self)] = device.native_key
        if not device.adopted:
            self._account.count_context()

    def _default_pool(self) -> Pool:
        return Pool._default(
            self._new_arena(os.environ.get("DEVMEM_LIMIT", "").strip() or None, "DEVMEM_LIMIT")
        )

    def _new_arena(self, limit: Size | None, name: str) -> Arena:
        self._check_open()
        arena = Arena(self, self._device, self._account, read_limit(limit, name, self._account.capacity))
        self._arenas[id(arena)] = arena
        if self._closed:  # By another thread, which may have missed this arena.
            arena.close()
        return arena

    def _check_open(self) -> None:
        gate.check_fork()
        if self._closed:
            raise ReleasedError(
                f"this context on {self.device.id} is closed. devmem.context() makes a new one."
            )

    def _context(self) -> Context:
        return self

    def _has_successor(self) -> bool:
        return self._closed

    def _open_arena(self) -> Arena:
        arena = self._pool._arena
        return self.pool._arena if arena.closed else arena

    def _allocator(self, arena: Arena, lane: Lane | None) -> Allocator:
        """An allocator that is ordered on `lane`, or by default on the default lane."""
        self._check_open()
        origin = self._device.origin(lane or self._device.lane())
        return Allocator(arena, lane, lambda: self._successor(origin))

    def _successor(self, origin: Any) -> Arena:
        device = self._device
        if self._closed or (device.current_index and device.current_index() != device.index):
            return Pool._find_context(origin)._open_arena()
        return self._open_arena()

    @property
    def backend(self) -> str:
        """``"cuda"`` or ``"opencl"``."""
        return self._device.backend

    @property
    def device(self) -> DeviceInfo:
        """The device's id, name and sizes."""
        return self._device.info

    @property
    def handle(self) -> Any:
        """The ``cl.Context`` or ``cupy.cuda.Device``."""
        handle = self._device.handle
        self._check_open()
        return handle

    @property
    def queue(self) -> Any:
        """The default queue; on CUDA, CuPy's current stream for this device."""
        self._check_open()
        return self._device.lane().queue

    @property
    def pool(self) -> Pool:
        """The default pool. If it was closed, a new one takes its place."""
        self._check_open()
        closed = self._pool
        if closed.closed:
            fresh = self._default_pool()
            self._pool = fresh if self._pool is closed else self._pool
        return self._pool

    @property
    def closed(self) -> bool:
        """Whether `close()` or `release_all()` ended this context."""
        return self._closed

    def synchronize(self) -> None:
        """Wait for the work on every queue that devmem was shown; on CUDA, for the whole device."""
        self._check_open()
        self._device.synchronize()

    def close(self) -> None:
        """Finish queued work, and close every buffer and pool here. Closing twice does nothing.

        An adopted native context or queue stays usable by its owner.
        """
        self._shut()

    def _shut(self) -> Callable[[], str | None] | None:
        if gate.forked:
            return None
        self._closed = True
        self._on_close(self)
        for weak in self._arenas.valuerefs():
            if (arena := weak()) is not None:
                arena.close()
        if self._device.handle is None:
            return None
        try:
            self._device.synchronize()
        except Exception as error:
            logger.warning("could not finish the work on %s: %s", self.device.id, error)
        outstanding(self._account)
        self._account.contexts.pop(id(self), None)
        return self._device.close()

    def __enter__(self) -> Self:
        self._push()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._pop(error)

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}Context on {self.device.id}>"

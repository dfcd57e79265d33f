"""One native context, with its default queue and its pools."""

from __future__ import annotations

import os
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, overload

import numpy as np

from ..._native.allocation import Allocator
from ..._native.buffer import new_buffer
from ..._native.current import note_entry
from ..._native.interrupts import PendingExit, finishing
from .. import log
from ..buffers.host_buffer import HostBuffer
from ..errors import ReleasedError
from ..ledger import ledger
from ..ordering import releases
from ..pools import trimming
from ..pools.pinned import new_pinned_pool
from ..pools.policy import new_pool
from ..pools.splitting import BarelySplitting, Splitting
from ..pools.whole import WholeBuffers
from ..sanitizer import damage
from ..sizes import read_limit
from ..weak import live_values
from .allocating import Allocating

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import DTypeLike

    from ..backend import Device, DeviceInfo
    from ..pools.pinned import PinnedPool
    from ..pools.policy import CachingPool, DevicePool
    from ..sizes import Shape, Size
    from .pool import Pool


T = TypeVar("T", bound=np.generic)
P = TypeVar("P", bound="CachingPool")
PublicPool: TypeAlias = "Callable[[DevicePool], Pool]"  # Gives a default pool its public face.


class ContextOwner(Protocol):
    """What a context needs from the registry that made it."""

    public_pool: PublicPool

    def context(self, device: Any) -> Context: ...

    def forget(self, closed: Context) -> None: ...


class Entry(NamedTuple):
    """One ``with`` block of a pool or context."""

    pool: DevicePool  # Where it allocates, until that closes.
    block: object  # The `Pool` or `Context` itself.
    device_switch: PendingExit  # Keeps the library's current device in step.
    origin: Any  # The argument for `context()` that stands for the same place after `release_all()`.
    running: set[int] | None  # As `Pool._running`. None for a context, whose pool is a default one.


# The blocks that this thread or task is in, innermost last.
entered: ContextVar[tuple[Entry, ...]] = ContextVar("devmem_entered", default=())


def enter(block: object, pool: DevicePool, running: set[int] | None) -> None:
    pool.owner._check_open()
    trimming.check_open(pool)
    device = pool.source
    origin = device.queue().handle if device.adopted else device.info.id
    entry, before = Entry(pool, block, PendingExit(), origin, running), entered.get()
    try:
        entry.device_switch.enter(device.activate())
        if running is not None:
            running.add(id(entry))
        note_entry()
        entered.set((*before, entry))
    except BaseException as error:
        _end(entry, before, error)
        raise


def leave(block: object, error: object) -> bool:
    """Returns False if the block was entered in another thread or task."""
    stack = entered.get()
    # Generators can leave their blocks in any order.
    for index in reversed(range(len(stack))):
        if stack[index].block is block:
            _end(stack[index], stack[:index] + stack[index + 1 :], error)
            return True
    return False


def _end(entry: Entry, rest: tuple[Entry, ...], error: object) -> None:
    """The entry leaves the stack last, so that after Ctrl-C it can be found and ended again."""
    try:
        entry.device_switch.run(None, None, None)
    except Exception:
        if error is None:  # A broken driver must not hide the error that broke it.
            raise
    finally:
        if entry.running is not None:
            entry.running.discard(id(entry))
        entered.set(rest)


class Context(Allocating):
    """A device and its native context, made and owned by `devmem.context()`.

    ``with context:`` makes it current (CuPy's device too) and tears nothing down. After `close()` or
    `release_all()`, members other than `backend`, `device` and `closed` raise `ReleasedError`.
    """

    def __init__(self) -> None:
        raise TypeError("a Context is made by devmem.context().")

    @classmethod
    def _over(cls, device: Device, owner: ContextOwner) -> Self:
        self = cls.__new__(cls)
        self._start(device, owner)
        return self

    def _start(self, device: Device, owner: ContextOwner) -> None:
        self._device = device
        self._owner = owner
        self._closed = False
        self._was_asked_for = False  # By `devmem.context()`, or for its `handle`.
        self._account = ledger.account(device.info, device.meter)
        self._pools: weakref.WeakValueDictionary[int, CachingPool] = weakref.WeakValueDictionary()
        self._pinned: PinnedPool | None = None
        self._pool = self._default_pool()
        self._account.contexts[id(self)] = device.native_key
        if not device.adopted:
            ledger.note_context(self._account)

    def _default_pool(self) -> Pool:
        limit = os.environ.get("DEVMEM_LIMIT", "").strip() or None
        return self._owner.public_pool(self._new_pool(limit, is_default=True))

    def _new_pool(self, limit: Size | None, *, is_default: bool, spills: bool = False) -> DevicePool:
        self._check_open()
        nbytes = read_limit(limit, "DEVMEM_LIMIT" if is_default else "limit", self._account.capacity)
        splitting = BarelySplitting if spills else Splitting
        strategy = WholeBuffers() if self._device.keeps_buffers_whole else splitting()
        return self._own(new_pool(self._device, self._account, strategy, nbytes, spills=spills, owner=self))

    def _new_pinned_pool(self, *, pooling: bool) -> PinnedPool:
        self._check_open()
        return self._own(new_pinned_pool(self._device, pooling=pooling))

    def _own(self, pool: P) -> P:
        self._pools[id(pool)] = pool
        if self._closed:  # By another thread, which may have missed this pool.
            trimming.close(pool)
        return pool

    def _pinned_pool(self) -> PinnedPool:
        self._check_open()
        if self._pinned is None:
            fresh = self._new_pinned_pool(pooling=True)
            self._pinned = self._pinned or fresh
        return self._pinned

    def _check_open(self) -> None:
        ledger.check_fork()
        if self._closed:
            raise ReleasedError(
                f"this context on {self.device.id} is closed. devmem.context() makes a new one."
            )

    def _open_pool(self) -> DevicePool:
        pool = self._pool._inner
        return self.pool._inner if pool.closed else pool

    def _allocator(self, pool: DevicePool, queue: Any) -> Allocator:
        """One of a pool's, which is ordered on the library's `queue`, or on the default one for None."""
        self._check_open()
        origin = self._device.origin(self._device.queue(queue))
        return Allocator(pool, queue, lambda: self._successor(origin), self._device.allocator_error)

    def _successor(self, origin: Any) -> DevicePool:
        """The pool that serves an allocator whose own has closed, or is not on the current device."""
        device = self._device
        if self._closed or (device.current_index and device.current_index() != device.index):
            return self._owner.context(origin)._open_pool()
        return self._open_pool()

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
        handle, self._was_asked_for = self._device.handle, True
        self._check_open()
        return handle

    @property
    def queue(self) -> Any:
        """The default queue; on CUDA, CuPy's current stream for this device."""
        self._check_open()
        return self._device.queue().handle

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

    @overload
    def pinned(self, shape: Shape, *, label: str | None = ...) -> HostBuffer[np.uint8]: ...
    @overload
    def pinned(
        self, shape: Shape, dtype: type[T] | np.dtype[T], *, label: str | None = ...
    ) -> HostBuffer[T]: ...
    @overload
    def pinned(self, shape: Shape, dtype: DTypeLike, *, label: str | None = ...) -> HostBuffer[Any]: ...
    def pinned(
        self, shape: Shape, dtype: DTypeLike = np.uint8, *, label: str | None = None
    ) -> HostBuffer[Any]:
        """As `devmem.pinned`, for this context."""
        pool = self._pinned_pool()
        pool.policy.refuse_in_capture(pool, pool.policy.find_free_list(pool, None))
        return new_buffer(HostBuffer, pool, shape, dtype, None, label)

    def synchronize(self) -> None:
        """Wait for the work on every queue that has used devmem's memory; on CUDA, for the whole device."""
        self._check_open()
        self._device.synchronize()
        releases.catch_up()

    def close(self) -> None:
        """Finish queued work, and close every buffer and pool here. Closing twice does nothing.

        An adopted native context or queue stays usable by its owner.
        """
        self._shut()
        damage.raise_any(damage.unraised(self._account))

    def _close_if_unused(self) -> bool:
        """Says whether it is closed. If not, it at least gives its caches back."""
        pools = [each for each in live_values(self._pools) if not each.closed]
        own = (self._pool._inner, self._pinned)
        if self._was_asked_for or any(each not in own or each.allocations() for each in pools):
            trimming.trim_pools(pools)
        else:
            self._shut()
        return self._closed

    def _shut(self) -> Callable[[], str | None] | None:
        if ledger.forked:
            return None
        self._closed = True
        self._owner.forget(self)
        for pool in live_values(self._pools):
            trimming.close(pool)
        if self._device.handle is None:
            return None
        try:
            self._device.synchronize()
        except Exception as error:
            log.warning("could not finish the work on %s: %s", self.device.id, error)
        releases.catch_up()
        trimming.leaving(self._account)  # It frees what a graph capture had put off.
        self._account.contexts.pop(id(self), None)
        return self._device.close()

    def __enter__(self) -> Self:
        enter(self, self._open_pool(), None)
        return self

    @finishing
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        leave(self, error)

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}Context on {self.device.id}>"

"""For `install()`: sees CuPy's allocations by standing in front of whichever allocator it uses."""

from __future__ import annotations

import functools
import heapq
import threading
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core import cap
from ..._core.errors import CaptureError, OutOfMemoryError
from ..._core.ledger import Account, ledger
from ..._core.pool import registry
from ..._native.allocator import Allocator
from ..patching import patch
from . import graphs, pools
from .device import OUT_OF_MEMORY, AllocatorOutOfMemoryError
from .pointer import Watcher

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from contextlib import ExitStack

    from cupy.cuda import MemoryPool

_MAX_BLOCKS = 256
_NO_POOL = getattr(cupy.cuda.memory, "_malloc", None)  # What `set_allocator(None)` sets.


class _Tracker:
    def __init__(self) -> None:
        self.active = True
        self.accounts: dict[int, Account] = {}  # Made on first use, so that hooking starts no driver.

    def stop(self) -> None:
        self.active = False
        self.accounts.clear()

    def watch(self, allocator: Callable[[int], Any]) -> Watcher:
        if (pool := pools.pool_behind(allocator)) is not None:
            with suppress(TypeError):  # It takes no weak reference.
                pools.seen[id(pool)] = pool
        return Watcher(allocator, pool, self)

    def account(self, index: int) -> Account | None:
        return self.accounts.setdefault(index, pools.account_of(index)) if self.active else None

    def intercept(self, allocator: Callable[[int], Any], pool: MemoryPool | None, nbytes: int) -> Any:
        """Serve a request from devmem's pool, refuse it for `--limit`, or return None to let it pass."""
        if not self.active or not nbytes or isinstance(allocator, Allocator) or runtime.is_hip:
            return None
        is_default = pool is cupy.get_default_memory_pool()
        # During a capture only CuPy's own allocator will do. The program has arranged things for that one.
        with suppress(CaptureError):
            if ledger.sanitizer is not None and (is_default or _gives_plain_memory(allocator, pool)):
                return _from_current_pool(nbytes)
            if ledger.pooling and is_default:
                return _from_current_pool(nbytes)
        if ledger.cap_for is not None and (account := self.account(runtime.getDevice())):
            cap.admit(account, nbytes, AllocatorOutOfMemoryError)
            if pool is not None and pool.free_bytes() + nbytes > account.room_under_cap():
                pools.empty(pool, runtime.getDevice())
        return None

    def failed(self, nbytes: int, error: Exception) -> None:
        is_full = isinstance(error, MemoryError) or getattr(error, "status", None) == OUT_OF_MEMORY
        # devmem's own pools tell of their failures.
        if (
            is_full
            and not isinstance(error, OutOfMemoryError)
            and (account := self.account(cupy.cuda.Device().id))
        ):
            ledger.note_failure(account, nbytes)

    def fetched(self, account: Account, address: int, nbytes: int, pool_bytes: int) -> None:
        """A pool has taken a large block from the driver."""
        account.library_peak = max(account.library_peak, pool_bytes)
        if len(account.library_growth) < _MAX_BLOCKS:
            account.library_growth[ledger.sites.user().key] += nbytes
        # The pool does not say when it gives a block back. A block that this one overlaps must have gone.
        blocks = dict(account.library_blocks).items()
        kept = [(start, size) for start, size in blocks if not address - size < start < address + nbytes]
        account.library_blocks = dict(heapq.nlargest(_MAX_BLOCKS, [*kept, (address, nbytes)], lambda b: b[1]))


def _from_current_pool(nbytes: int) -> Any:
    pool = registry.routes.pool_for(cupy.cuda.get_current_stream())
    return Allocator(pool, None, lambda: pool, AllocatorOutOfMemoryError)(nbytes)


def _gives_plain_memory(allocator: Callable[[int], Any], pool: MemoryPool | None) -> bool:
    """devmem's memory cannot stand for managed memory, nor for that of an allocator with ways of its own."""
    if allocator is _NO_POOL:
        return True
    if type(pool) is not cupy.cuda.MemoryPool or graphs.in_progress(runtime.getDevice()):
        return False
    return bool(runtime.pointerGetAttributes(allocator(1).ptr).type == runtime.memoryTypeDevice)


def _outside_using_allocator(step: Callable[[], None]) -> None:
    """CuPy refuses to set its allocator inside `using_allocator`. A new thread is outside any such block."""
    try:
        step()
    except ValueError:
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()


def hook(undo: ExitStack) -> list[str]:
    """Hook CuPy, and return what the hooks fail to see."""
    tracker = _Tracker()
    ledger.opaque_holders.add(cupy.cuda.memory.PooledMemory)
    undo.callback(tracker.stop)
    real_get, real_set, real_using = (
        cupy.cuda.get_allocator,
        cupy.cuda.set_allocator,
        cupy.cuda.using_allocator,
    )

    @functools.wraps(real_get)
    def get_allocator() -> Any:
        allocator = real_get()
        return allocator.inner if isinstance(allocator, Watcher) else allocator

    @functools.wraps(real_set)
    def set_allocator(allocator: Any = None) -> None:
        real_set(allocator)  # CuPy checks the call, and knows what None stands for.
        if tracker.active:
            real_set(tracker.watch(real_get()))

    @functools.wraps(real_using)
    @contextmanager
    def using_allocator(allocator: Any = None) -> Iterator[None]:
        with real_using(allocator), real_using(tracker.watch(real_get())):
            yield

    try:
        set_allocator(get_allocator())
    except ValueError:
        return ["CuPy's arrays, as install() was called inside cupy.cuda.using_allocator()"]
    undo.callback(_outside_using_allocator, lambda: real_set(get_allocator()))
    for module in (cupy.cuda, cupy.cuda.memory):
        patch(undo, module, "get_allocator", get_allocator)
        patch(undo, module, "set_allocator", set_allocator)
    patch(undo, cupy.cuda, "using_allocator", using_allocator)
    return [] if isinstance(real_get(), Watcher) else ["CuPy's arrays"]

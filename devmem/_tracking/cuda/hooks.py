"""For tracking: counts CuPy's allocations, and serves or refuses them where a flag asks for that."""

from __future__ import annotations

import functools
import gc
import heapq
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._backends.cuda import allocators, cupy_pools, graphs
from ..._backends.cuda.device import AllocatorOutOfMemoryError
from ..._backends.cuda.out_of_memory import is_cupys_shortage
from ..._backends.cuda.pointer import Watcher
from ..._backends.patching import patch_compiled
from ..._core.contexts.pool import registry
from ..._core.errors import CaptureError
from ..._core.ledger import Account, Limit, ledger
from ..._core.pools.trimming import trim_pools
from ..._native.allocation import Allocator, State
from .. import decision
from .existing import count_existing
from .launches import count_launches

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack

    from cupy.cuda import MemoryPool

_MAX_BLOCKS, _MAX_STREAMS = 256, 4096
_LIMIT = "CuPy's set_limit() or CUPY_GPU_MEMORY_LIMIT"
_NO_POOL = getattr(cupy.cuda.memory, "_malloc", None)  # What `set_allocator(None)` sets.


class _Tracker:
    def __init__(self) -> None:
        self.active = True
        self.accounts: dict[int, Account] = {}  # Made on first use, so that hooking starts no driver.

    def stop(self) -> None:
        self.active = False
        self.accounts.clear()
        allocators.set_watcher(None)
        cupy_pools.tracked.clear()

    def watch(self, allocator: Callable[[int], Any], allocate: Callable[[int], Any]) -> Watcher:
        cupy_pools.forget_dropped()
        if (pool := cupy_pools.note_pool(allocator)) is not None:
            cupy_pools.tracked[id(pool)] = pool
        return Watcher(allocator, allocate, pool, self)

    def account(self, index: int) -> Account | None:
        return self.accounts.setdefault(index, cupy_pools.account_of(index)) if self.active else None

    def intercept(self, allocator: Callable[[int], Any], pool: MemoryPool | None, nbytes: int) -> Any:
        """Serve a request from devmem's pool, refuse it for `--limit`, or return None to let it pass."""
        if not self.active or not nbytes or isinstance(allocator, Allocator) or runtime.is_hip:
            return None
        is_default = pool is cupy.get_default_memory_pool()
        # During a capture only CuPy's own allocator will do. The program has arranged things for that one.
        with suppress(CaptureError):
            if ledger.sanitizer is not None and (is_default or _gives_plain_memory(allocator, pool)):
                return _divert(pool, nbytes)
            if ledger.pooling and is_default:
                return _divert(pool, nbytes)
        if ledger.run_limit_for is not None and (account := self.account(runtime.getDevice())):
            decision.admit(account, nbytes, AllocatorOutOfMemoryError)
            if pool is not None and pool.free_bytes() + nbytes > account.room_under_run_limit():
                cupy_pools.empty(pool, runtime.getDevice())
        return None

    def failed(self, pool: MemoryPool | None, nbytes: int, error: Exception) -> None:
        if ledger.on_failure is None or not is_cupys_shortage(error):
            return
        if account := self.account(cupy.cuda.Device().id):
            limit = cupy_pools.limit_of(pool)
            is_over_limit = pool is not None and limit and pool.total_bytes() + nbytes > limit
            cupy_pools.track_all()
            ledger.note_failure(
                account, nbytes, Limit(_LIMIT, limit, pool.used_bytes()) if pool and is_over_limit else None
            )

    def note_stream(self, account: Account) -> None:
        """A pool has given out memory that it has not given out lately. It keeps a cache for each stream."""
        if len(account.library_streams) < _MAX_STREAMS:
            account.library_streams.add(cupy.cuda.get_current_stream().ptr)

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


def _divert(pool: MemoryPool | None, nbytes: int) -> Any:
    """devmem's pool takes the place of CuPy's, and so obeys its limit."""
    if pool is None or not (limit := pool.get_limit()):
        return _from_current_pool(nbytes)
    account = cupy_pools.account_of(runtime.getDevice())
    _check_limit(account, pool, nbytes)
    before, pointer = account.reserved, _from_current_pool(nbytes)
    if account.reserved > max(before, limit):  # The limit covers the cache too.
        trim_pools(ledger.pools(account))
    return pointer


def _check_limit(account: Account, pool: MemoryPool, nbytes: int) -> None:
    """Raise CuPy's own error where its pool would. devmem's buffers do not count, as they are not arrays."""
    limit = pool.get_limit()
    if pool.used_bytes() + account.in_use + nbytes <= limit:
        return
    for collects in (False, True):
        if collects:
            gc.collect()
        everything = [each for ours in ledger.pools(account) for each in ours.allocations()]
        used = pool.used_bytes() + sum([each.nbytes for each in everything if each.state is State.HELD])
        if used + nbytes <= limit:
            return
    ledger.note_failure(account, nbytes, Limit(_LIMIT, limit, used))
    raise cupy.cuda.memory.OutOfMemoryError(nbytes, used, limit)


def _also_trimming(real: Callable[..., None]) -> Callable[..., None]:
    """Where devmem's pool serves the arrays, its cache must go too.

    CuPy itself calls `free_all_blocks()` when planning an FFT runs out of memory.
    """

    @functools.wraps(real)
    def free_all_blocks(pool: MemoryPool, stream: object = None) -> None:
        real(pool, stream)
        if ledger.sanitizer is not None or (ledger.pooling and pool is cupy.get_default_memory_pool()):
            trim_pools(ledger.pools(cupy_pools.account_of(runtime.getDevice())))

    return free_all_blocks


def _gives_plain_memory(allocator: Callable[[int], Any], pool: MemoryPool | None) -> bool:
    """devmem's memory cannot stand for managed memory, nor for that of an allocator with ways of its own."""
    if allocator is _NO_POOL:
        return True
    if type(pool) is not cupy.cuda.MemoryPool or graphs.in_progress(runtime.getDevice()):
        return False
    return bool(runtime.pointerGetAttributes(allocator(1).ptr).type == runtime.memoryTypeDevice)


def hook_arrays(undo: ExitStack) -> None:
    pass  # Every array passes the allocator.


def hook(undo: ExitStack) -> list[str]:
    """Hook CuPy, and return what the hooks fail to see."""
    tracker = _Tracker()
    ledger.opaque_holders.add(cupy.cuda.memory.PooledMemory)
    undo.callback(tracker.stop)
    allocators.set_watcher(tracker.watch)
    ledger.borrower_types[cupy._core.dlpack.DLPackMemory] = lambda memory: memory.ptr
    count_launches(ledger.clock)
    undo.callback(count_launches, None)
    kind = cupy.cuda.MemoryPool
    patch_compiled(undo, kind, "free_all_blocks", _also_trimming(kind.free_all_blocks))
    count_existing()
    return []

"""Hooks CuPy: its allocator, its pools and its kernels."""

from __future__ import annotations

import functools
import heapq
import weakref
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._backends.cuda import allocators, cupy_pools
from ..._backends.cuda.out_of_memory import is_cupys_shortage
from ..._backends.patching import patch_compiled
from ..._core.ledger import Account, Limit, ledger
from ..._core.pools.trimming import trim_pools
from ..._native.allocation import Allocator
from ..activity import activity_on
from ..decision import decide
from .diversion import CUPYS_LIMIT, CupyRequest
from .existing import count_existing
from .launches import count_launches
from .watcher import Watcher

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack

    from cupy.cuda import MemoryPool

_MAX_BLOCKS, _MAX_STREAMS = 256, 4096

allocators.wrappers.append(Watcher)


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
        """The result of `decide`, for a request that is the library's own."""
        if not self.active or not nbytes or isinstance(allocator, Allocator) or runtime.is_hip:
            return None
        return decide(CupyRequest(allocator, pool, nbytes))

    def failed(self, pool: MemoryPool | None, nbytes: int, error: Exception) -> None:
        if ledger.on_failure is None or not is_cupys_shortage(error):
            return
        if account := self.account(cupy.cuda.Device().id):
            limit = cupy_pools.limit_of(pool)
            is_over_limit = pool is not None and limit and pool.total_bytes() + nbytes > limit
            cupy_pools.track_all()
            ledger.note_failure(
                account,
                nbytes,
                Limit(CUPYS_LIMIT, limit, pool.used_bytes()) if pool and is_over_limit else None,
            )

    def note_stream(self, account: Account) -> None:
        """A pool has given out memory that it has not given out lately. It keeps a cache for each stream."""
        if len(streams := activity_on(account).pool_streams) < _MAX_STREAMS:
            streams.add(cupy.cuda.get_current_stream().ptr)

    def fetched(self, account: Account, address: int, nbytes: int, pool_bytes: int) -> None:
        """A pool has taken a large block from the driver."""
        seen = activity_on(account)
        seen.pool_peak = max(seen.pool_peak, pool_bytes)
        if len(seen.pool_growth) < _MAX_BLOCKS:
            seen.pool_growth[ledger.sites.user().key] += nbytes
        # The pool does not say when it gives a block back. A block that this one overlaps must have gone.
        blocks = dict(seen.pool_blocks).items()
        kept = [(start, size) for start, size in blocks if not address - size < start < address + nbytes]
        seen.pool_blocks = dict(heapq.nlargest(_MAX_BLOCKS, [*kept, (address, nbytes)], lambda b: b[1]))


def _also_trimming(real: Callable[..., None]) -> Callable[..., None]:
    """Where devmem's pool serves the arrays, its cache must go too.

    CuPy itself calls `free_all_blocks()` when planning an FFT runs out of memory.
    """

    @functools.wraps(real)
    def free_all_blocks(pool: MemoryPool, stream: object = None) -> None:
        real(pool, stream)
        if ledger.diverts(pool is cupy.get_default_memory_pool()):
            trim_pools(ledger.pools(cupy_pools.account_of(runtime.getDevice())))

    return free_all_blocks


def count_pinned() -> None:
    """Count what CuPy's pinned pool takes from the driver. Call it before CuPy has pinned anything."""

    class CountedMemory(cupy.cuda.PinnedMemory):
        """Unlike its base, it takes a weak reference."""

    def allocate(nbytes: int) -> Any:
        memory = CountedMemory(nbytes, runtime.hostAllocPortable)
        pinned = activity_on(cupy_pools.account_of(runtime.getDevice())).pinned
        weakref.finalize(memory, pinned.remove, nbytes).atexit = False
        pinned.add(ledger.sites.user().key, nbytes)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    # The pool tells nothing of its size. So it starts afresh, over an allocator that counts.
    pool = cupy.get_default_pinned_memory_pool()
    type(pool).__init__(pool, allocate)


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

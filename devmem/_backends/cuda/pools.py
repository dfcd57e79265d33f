"""CuPy's own pools and caches: what they hold, and emptying them."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.backend import LibraryPool
from ..._core.ledger import ledger
from ..._core.weak import live_values
from .. import pytorch
from . import graphs
from .driver import BesideCaptures, devices_in_use, on_device
from .listing import describe, meter

if TYPE_CHECKING:
    from ..._core.ledger import Account

# The pools that `install()` has met, by id.
seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def account_of(index: int) -> Account:
    return ledger.account(describe(index), meter(index))


def pool_behind(allocator: object) -> Any:
    """The pool whose `malloc` an allocator is, if it is one."""
    pool = getattr(allocator, "__self__", None)
    return pool if all(hasattr(pool, f"{kind}_bytes") for kind in ("used", "free", "total")) else None


def library_pools() -> list[LibraryPool]:
    known = [cupy.get_default_memory_pool(), pool_behind(cupy.cuda.get_allocator()), *live_values(seen)]
    pools = {pool for pool in known if pool is not None}
    usage = []
    for index in devices_in_use():
        with on_device(index):
            if any(pool.total_bytes() for pool in pools):
                account = account_of(index)
                used, cached = _usage(pools, account)
                if used or cached:
                    usage.append(LibraryPool("CuPy", account.id, used, cached))
    return usage


def _usage(pools: set[Any], account: Account) -> tuple[int, int]:
    """The bytes in use and cached on the current device.

    A pool's total includes a request that the driver has yet to answer. In CuPy 14.1 and later its free bytes
    do too.
    """
    pending = account.library_pending
    used = sum(pool.used_bytes() for pool in pools)
    free = sum(pool.free_bytes() for pool in pools)
    total = sum(pool.total_bytes() for pool in pools)
    pending = max(pending, account.library_pending)  # Another thread may have begun a request meanwhile.
    return used, max(min(free, total - used - pending), 0)


def clear_plans(index: int) -> None:
    """Empty the calling thread's cache of FFT plans, which keep their work areas."""
    with on_device(index):
        if not graphs.in_progress(index):
            with BesideCaptures():
                plans = cupy.fft.config.get_plan_cache()
                if plans.get_curr_size():  # CuPy runs a full garbage collection in `clear`.
                    plans.clear()


def empty(pool: cupy.cuda.MemoryPool, index: int) -> None:
    if not graphs.in_progress(index):
        with BesideCaptures():
            pool.free_all_blocks()


def trim_library(index: int) -> int:
    """Returns the device bytes given back. During a capture the caches stay, as the graph may use them."""
    pool = cupy.get_default_memory_pool()
    with on_device(index):
        if graphs.in_progress(index):
            return 0
        before = pool.total_bytes()
        clear_plans(index)
        with BesideCaptures():
            pool.free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()
            return max(before - pool.total_bytes(), 0) + pytorch.empty_cache()


def count_pinned() -> None:
    """Count what CuPy's pinned pool takes from the driver. Call it before CuPy has pinned anything."""

    class CountedMemory(cupy.cuda.PinnedMemory):
        """Unlike its base, it takes a weak reference."""

    def allocate(nbytes: int) -> Any:
        memory = CountedMemory(nbytes, runtime.hostAllocPortable)
        pinned = account_of(runtime.getDevice()).library_pinned
        weakref.finalize(memory, pinned.remove, nbytes).atexit = False
        pinned.add(ledger.sites.user().key, nbytes)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    # The pool tells nothing of its size. So it starts afresh, over an allocator that counts.
    pool = cupy.get_default_pinned_memory_pool()
    type(pool).__init__(pool, allocate)

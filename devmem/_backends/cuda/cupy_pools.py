"""CuPy's own pools and caches: what they hold, and emptying them."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import cupy

from ..._core.backend import LibraryPool
from ..._core.heap import instances
from ..._core.ledger import ledger
from ..._core.weak import dropped_keys
from .. import pytorch
from . import graphs
from .driver import BesideCaptures, devices_in_use, on_device
from .listing import describe, meter

if TYPE_CHECKING:
    from ..._core.ledger import Account

# CuPy's own function, as tracking replaces it with one that may empty devmem's cache too.
_free_all_blocks = cupy.cuda.MemoryPool.free_all_blocks
# CuPy's pools take no weak reference, and a strong one delays the return of a dropped pool's cache. So devmem
# keeps the program's pools only while it tracks, as reports need them, and only until they are dropped.
tracked: dict[int, Any] = {}
# By device, the large requests that are inside a pool just now. It counts them before the driver agrees.
pending: defaultdict[int, int] = defaultdict(int)
_has_met_others = False  # Whether it is worth searching Python's objects for pools.


@functools.cache
def account_of(index: int) -> Account:
    return ledger.account(describe(index), meter(index))


def note_pool(allocator: object) -> Any:
    """The pool whose `malloc` an allocator is, if it is one."""
    global _has_met_others
    pool = getattr(allocator, "__self__", None)
    if not (hasattr(pool, "used_bytes") and hasattr(pool, "free_bytes") and hasattr(pool, "total_bytes")):
        return None
    _has_met_others |= pool is not cupy.get_default_memory_pool()
    return pool


def room_under_limit() -> int | None:
    """What the pool that serves the current device's arrays may still give out, if it has a limit."""
    rooms = [limit - pool.used_bytes() for pool in _known_pools() if (limit := limit_of(pool))]
    return min(rooms, default=None)


def limit_of(pool: object) -> int:
    """0 if it has none."""
    return int(pool.get_limit()) if hasattr(pool, "get_limit") else 0


def track_all() -> None:
    """Also count the pools that have never been CuPy's allocator."""
    tracked.update({id(each): each for each in _all_pools()})


def forget_dropped() -> None:
    for key in dropped_keys(tracked):
        tracked.pop(key, None)


def _known_pools() -> set[Any]:
    forget_dropped()
    known = {cupy.get_default_memory_pool(), note_pool(cupy.cuda.get_allocator()), *list(tracked.values())}
    return known - {None}


def _all_pools() -> set[Any]:
    return set(instances(cupy.cuda.MemoryPool, cupy.cuda.MemoryAsyncPool))


def library_pools() -> list[LibraryPool]:
    pools = _known_pools()
    usage = []
    for index in devices_in_use():
        with on_device(index):
            if pending[index] or any(pool.total_bytes() for pool in pools):
                used, cached, asked_for = _usage(pools, index)
                if used or cached or asked_for:
                    device, call = account_of(index).id, _how_to_empty(pools)
                    usage.append(LibraryPool("CuPy", device, used, cached, call, is_growing=asked_for > 0))
    return usage


def _how_to_empty(pools: set[Any]) -> str:
    is_default = (
        len(pools) == 1 or max(pools, key=lambda pool: pool.free_bytes()) is cupy.get_default_memory_pool()
    )
    return f"{'cupy.get_default_memory_pool()' if is_default else 'your_pool'}.free_all_blocks()"


def _usage(pools: set[Any], index: int) -> tuple[int, int, int]:
    """The bytes in use, cached and `pending` on the current device.

    A pool's total includes a request that the driver has yet to answer. In CuPy 14.1 and later its free bytes
    do too.
    """
    asked_for = pending[index]
    used = free = total = 0
    for pool in pools:
        used, free, total = used + pool.used_bytes(), free + pool.free_bytes(), total + pool.total_bytes()
    asked_for = max(asked_for, pending[index])  # Another thread may have begun a request meanwhile.
    return used, max(min(free, total - used - asked_for), 0), asked_for


def clear_plans(index: int) -> None:
    """Empty the calling thread's cache of FFT plans, which keep their work areas."""
    with on_device(index):
        if not graphs.in_progress(index):
            with BesideCaptures():
                plans = cupy.fft.config.get_plan_cache()
                # `plans.clear()` runs a full garbage collection, in which CuPy can swallow a Ctrl-C.
                for key, _ in list(plans):
                    del plans[key]


def empty(pool: cupy.cuda.MemoryPool, index: int) -> int:
    """Returns the bytes given back. During a capture the cache stays, as the graph may use it."""
    if graphs.in_progress(index) or not hasattr(pool, "free_all_blocks") or not pool.free_bytes():
        return 0
    before = pool.total_bytes()
    with BesideCaptures():
        if type(pool) is cupy.cuda.MemoryPool:
            _free_all_blocks(pool)
        else:
            pool.free_all_blocks()
    return max(before - pool.total_bytes(), 0)


def trim_library(index: int, *, thorough: bool = False) -> int:
    """Empty CuPy's and PyTorch's caches, and return the device bytes given back."""
    with on_device(index):
        if graphs.in_progress(index):
            return 0
        clear_plans(index)
        pools = _known_pools()
        if thorough or _has_met_others:
            pools |= _all_pools()
        from_cupy = sum(empty(pool, index) for pool in pools)
        with BesideCaptures():
            cupy.get_default_pinned_memory_pool().free_all_blocks()
            return from_cupy + pytorch.empty_cache()

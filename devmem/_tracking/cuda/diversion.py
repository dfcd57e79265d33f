"""A request of CuPy's as `decide` sees it, and how devmem's pools serve one."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._backends.cuda import allocators, cupy_pools, graphs
from ..._backends.cuda.device import AllocatorOutOfMemoryError
from ..._core.contexts.pool import registry
from ..._core.errors import CaptureError
from ..._core.ledger import Account, Limit, ledger
from ..._core.pools.trimming import trim_pools
from ..._native.allocation import Allocator, State
from ..decision import Request

if TYPE_CHECKING:
    from collections.abc import Callable

    from cupy.cuda import MemoryPool

CUPYS_LIMIT = "CuPy's set_limit() or CUPY_GPU_MEMORY_LIMIT"


class CupyRequest(Request):
    """`pool` is the one whose `malloc` the program's `allocator` is, if there is one."""

    error = AllocatorOutOfMemoryError
    unguarded_kinds = "managed memory, or arrays from a custom allocator or made during a graph capture"

    def __init__(self, allocator: Callable[[int], Any], pool: MemoryPool | None, nbytes: int) -> None:
        self._allocator, self._pool, self.nbytes = allocator, pool, nbytes
        self.is_default = pool is cupy.get_default_memory_pool()

    def account(self) -> Account:
        return cupy_pools.account_of(runtime.getDevice())

    def divert(self) -> Any:
        try:
            if self.is_default or _gives_plain_memory(self._allocator, self._pool):
                return _divert(self._pool, self.nbytes)
        except CaptureError:  # In a capture, the program counts on CuPy's own allocator.
            pass
        return None

    def cached_bytes(self) -> int:
        return 0 if self._pool is None else self._pool.free_bytes()

    def empty_cache(self) -> None:
        if self._pool is not None:
            cupy_pools.empty(self._pool, runtime.getDevice())


def _gives_plain_memory(allocator: Callable[[int], Any], pool: MemoryPool | None) -> bool:
    """devmem's memory cannot stand for managed memory, nor for that of an allocator with ways of its own."""
    if allocator is allocators.UNPOOLED:
        return True
    if type(pool) is not cupy.cuda.MemoryPool or graphs.in_progress(runtime.getDevice()):
        return False
    return bool(runtime.pointerGetAttributes(allocator(1).ptr).type == runtime.memoryTypeDevice)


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
    ledger.note_failure(account, nbytes, Limit(CUPYS_LIMIT, limit, used))
    raise cupy.cuda.memory.OutOfMemoryError(nbytes, used, limit)

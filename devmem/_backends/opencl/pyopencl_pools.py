"""What the PyOpenCL pools that tracking has met hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.backend import LibraryPool
from ..._core.weak import dropped_keys

if TYPE_CHECKING:
    from pyopencl.tools import MemoryPool

    from ..._core.ledger import Account

# By id. A pool takes no weak reference, so it is held here until nothing else refers to it.
_pools: dict[int, MemoryPool] = {}
accounts: dict[int, Account] = {}  # By the same ids.


def note(pool: MemoryPool, account: Account) -> None:
    if id(pool) not in accounts:
        _forget(dropped_keys(_pools))
        _pools[id(pool)], accounts[id(pool)] = pool, account


def _forget(keys: list[int]) -> None:
    for key in keys:
        accounts.pop(key, None)
        _pools.pop(key, None)


def forget_all() -> None:
    _forget(list(_pools))


def cached_bytes(pool: MemoryPool) -> int:
    return max(pool.managed_bytes - pool.active_bytes, 0)


def library_pools() -> list[LibraryPool]:
    _forget(dropped_keys(_pools))
    return [
        LibraryPool("PyOpenCL", account.id, pool.active_bytes, cached_bytes(pool), "your_pool.free_held()")
        for key, pool in dict(_pools).items()
        if (account := accounts.get(key)) is not None
    ]

"""What the PyOpenCL pools that tracking has met hold."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ..._core.backend import LibraryPool

if TYPE_CHECKING:
    from pyopencl.tools import MemoryPool

    from ..._core.ledger import Account

# By id. A pool takes no weak reference, so it is held here until nothing else refers to it.
known: dict[int, tuple[MemoryPool, Account]] = {}


def note(pool: MemoryPool, account: Account) -> None:
    if id(pool) not in known:
        forget_dropped()
        known[id(pool)] = (pool, account)


def keep_under_cap(pool: MemoryPool, account: Account) -> None:
    """Empty the pool's cache if it does not fit under `devmem run --limit`."""
    if pool.managed_bytes - pool.active_bytes > account.room_under_run_limit():
        pool.free_held()


def forget_dropped() -> None:
    for key, entry in dict(known).items():
        if sys.getrefcount(entry[0]) <= 2:  # The entry, and the argument of this call.
            known.pop(key, None)


def forget_all() -> None:
    known.clear()


def library_pools() -> list[LibraryPool]:
    forget_dropped()
    return [
        LibraryPool(
            "PyOpenCL",
            account.id,
            pool.active_bytes,
            max(pool.managed_bytes - pool.active_bytes, 0),
            "your_pool.free_held()",
        )
        for pool, account in list(known.values())
    ]

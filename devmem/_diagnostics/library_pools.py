"""What the pools of CuPy, PyOpenCL and PyTorch hold."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .._backends import pytorch
from .._core import loader
from .._core.ledger import ledger
from .._native.allocation import external_allocations
from .._tracking.activity import activity_on

if TYPE_CHECKING:
    from .._core.backend import LibraryPool
    from .._core.ledger import Account, Line

_TINY_SHARE = 16


class PoolUsage(NamedTuple):
    in_use: int = 0
    cached: int = 0


def library_pools() -> list[LibraryPool]:
    """It imports no library and opens no device."""
    if ledger.forked:
        return []
    found = []
    # A broken driver must not keep the books from being read.
    for name in loader.imported():
        # Another thread may be half way through the import.
        if not getattr(sys.modules[loader.LIBRARIES[name]].__spec__, "_initializing", False):
            with suppress(Exception):
                found += loader.load(name).library_pools()
    if "torch" in sys.modules:
        with suppress(Exception):
            found += pytorch.pools()
    return found


def total_usage(account: Account, pools: list[LibraryPool]) -> PoolUsage:
    in_use = cached = 0
    for pool in pools:
        if pool.device_id == account.id:
            in_use, cached = in_use + pool.in_use, cached + pool.cached
    return PoolUsage(in_use, cached)


def hooked_library(account: Account) -> str:
    """The library whose allocations on this device tracking sees."""
    return "CuPy" if account.id.startswith("cuda") else "PyOpenCL"


def hooked_usage(account: Account, pools: list[LibraryPool]) -> PoolUsage:
    return total_usage(account, [each for each in pools if each.library == hooked_library(account)])


def lines_that_keep_blocks(account: Account, cached: int) -> dict[Line, tuple[int, int]]:
    """The lines whose small arrays keep a large block of the library's pool: their bytes, and the blocks'."""
    fetched = dict(activity_on(account).pool_blocks)
    blocks = [(start, size) for start, size in fetched.items() if size <= 2 * cached]
    arrays = [each for each in external_allocations(ledger) if each.address] if blocks else []
    own: Counter[Line] = Counter()
    kept: Counter[Line] = Counter()
    for start, size in sorted(blocks, key=lambda block: -block[1])[:64]:
        inside = [each for each in arrays if start <= each.address < start + size]
        used = sum(each.nbytes for each in inside)
        if inside and used * _TINY_SHARE <= size and size - used <= cached + 512 * len(inside):
            line = inside[0].site.key
            own[line] += used
            kept[line] += size
    return {line: (own[line], size) for line, size in kept.most_common()}

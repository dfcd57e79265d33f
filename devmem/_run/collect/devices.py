"""Reads each device's figures for a record."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ..._core.ledger import ledger
from ..._core.pools.out_of_memory import free_beside
from ..._diagnostics.library_pools import hooked_library, hooked_usage, lines_that_keep_blocks
from ..._diagnostics.room import room_on
from ..._tracking.activity import activity_on
from ..record import Cache, Device, KeptBlock, Line, Pinned

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..._core.backend import LibraryPool
    from ..._core.ledger import Account
    from ..._diagnostics.snapshot import Snapshot
    from ..._native.stacks import StackTotals

_MAX_LINES = 10


def caches_on(account: Account, device: Snapshot, pools: list[LibraryPool]) -> list[Cache]:
    """One for each allocator, with devmem's first."""
    found = {
        "devmem": Cache(owner="devmem", in_use=0, cached=device.cached_bytes, how_to_empty="devmem.trim()")
    }
    for pool in pools:
        if pool.device_id == account.id:
            empty = Cache(owner=pool.library, in_use=0, cached=0, how_to_empty=pool.how_to_empty)
            cache = found.setdefault(pool.library, empty)
            cache["in_use"] += pool.in_use
            cache["cached"] += pool.cached
    return list(found.values())


def kept_blocks_on(account: Account, pools: list[LibraryPool]) -> list[KeptBlock]:
    """Largest first. It visits every allocation."""
    theirs = lines_that_keep_blocks(account, hooked_usage(account, pools).cached)
    found = [
        KeptBlock(owner=hooked_library(account), line=line, own_bytes=own, kept_bytes=kept)
        for line, (own, kept) in theirs.items()
    ]
    ours = free_beside([each for pool in ledger.pools(account) for each in pool.allocations()])[1]
    found += [
        KeptBlock(owner="devmem", line=line, own_bytes=account.held_at(line), kept_bytes=free)
        for line, free in ours.items()
        if free
    ]
    return sorted(found, key=lambda each: -each["kept_bytes"])[:_MAX_LINES]


class DeviceReader:
    def __init__(self, contexts_made: Mapping[Account, Counter[Line]]) -> None:
        self._largest_pools: dict[Account, int] = {}
        self._contexts_made = contexts_made

    def note_pool(self, account: Account, pools: list[LibraryPool]) -> None:
        """Keep the most that the hooked library's pool has held, for arrays that were seen."""
        usage = hooked_usage(account, pools)
        nbytes = min(usage.in_use, account.external) + usage.cached
        known = self._largest_pools.get(account, 0)
        self._largest_pools[account] = max(known, activity_on(account).pool_peak, nbytes)

    def read(
        self,
        account: Account,
        now: Snapshot,
        pools: list[LibraryPool],
        stacks: list[StackTotals],
        is_final: bool,
    ) -> Device:
        device = now.devices[account.id]
        own = [stack for stack in stacks if stack.device is account]
        self.note_pool(account, pools)
        seen = activity_on(account)
        is_unmeasured = is_final and device.untracked_bytes is None
        return Device(
            id=account.id,
            name=account.name,
            total_bytes=account.capacity,
            in_use=device._in_use(),
            room=room_on(account, now, max([stack.nbytes for stack in own], default=0) or 1),
            pinned_bytes=device.pinned_bytes,
            spilled_bytes=device.spilled_bytes,
            most_spilled=account.most_spilled,
            thrashed=Counter(account.thrashed).most_common(3),
            untracked=device.untracked_bytes,
            obstacle=(is_unmeasured and account.meter and account.meter.obstacle()) or "",
            caches=caches_on(account, device, pools),
            kept_blocks=kept_blocks_on(account, pools) if is_final else (),
            hooked_library=hooked_library(account),
            largest_pool=self._largest_pools[account],
            pool_line=_pool_line(account, own),
            stream_count=len(seen.pool_streams),
            fresh_arrays=seen.fresh_arrays,
            fresh_bytes=seen.fresh_array_bytes,
            contexts=Counter(self._contexts_made.get(account)).most_common(),
            pinned=_pinned(account, stacks),
        )


def _pool_line(account: Account, stacks: list[StackTotals]) -> Line | None:
    if fetched := Counter(activity_on(account).pool_growth).most_common(1):
        return fetched[0][0]
    busiest = max(stacks, key=lambda stack: stack.most * stack.allocations, default=None)
    return None if busiest is None else busiest.site.key


def _pinned(account: Account, stacks: list[StackTotals]) -> list[Pinned]:
    found, theirs, ours = [], activity_on(account).pinned, ledger.pinned_accounts.get(account.id)
    if theirs.peak:
        line = Counter(theirs.by_line).most_common(1)[0][0]
        found.append(Pinned(owner="CuPy", line=line, most=theirs.peak, nbytes=theirs.held))
    if ours is not None and (own := [stack for stack in stacks if stack.device is ours]):
        line = max(own, key=lambda stack: stack.most).site.key
        found.append(Pinned(owner="devmem", line=line, most=ours.read().peak, nbytes=ours.reserved))
    return found

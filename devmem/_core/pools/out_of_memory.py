"""Words the out-of-memory error: the request, what refused it, the largest holders and what to try."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ..._native.allocation import State
from ..._native.sites import describe
from ..ledger import Limit, ledger
from ..units import format_bytes, plural

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from ..._native.block_pool import Segment
    from ..ledger import Account, Line
    from .policy import CachingPool

_LINES_SHOWN = 5


def explain_shortage(
    pool: CachingPool, nbytes: int, largest: int, host_shortage: str, *, over_limit: bool
) -> str:
    """`largest` is the device's largest allocation. `over_limit` says that the pool's own limit refused.

    `host_shortage` says what the host has left, if that is why no more was spilled.
    """
    account, source = pool.policy.account, pool.source
    capacity = format_bytes(account.capacity)
    advice = "Close buffers you no longer need, or call devmem.why() to see what holds them."
    can_never_fit = nbytes > min(pool.limit if over_limit else account.capacity, largest)
    if can_never_fit:
        advice = "Work on it in pieces, as devmem.map_batches() and devmem.batches() do."
    if over_limit:
        reason = f"{format_bytes(limit_of(pool).in_use)} of the {format_bytes(pool.limit)} limit is in use"
        advice += " Pool.limit or DEVMEM_LIMIT sets the limit."
    elif nbytes > largest:
        reason = f"the largest single allocation on this {capacity} device is {format_bytes(largest)}"
    elif account.reserved + nbytes > account.capacity:
        reason = f"{format_bytes(account.in_use)} of the device's {capacity} is in use"
    else:
        reason = f"the driver is full, with {format_bytes(account.in_use)} of {capacity} in use by devmem"
        advice += " Other libraries or processes may hold the rest."
    if over_limit:
        allocations = [each for each in pool.allocations() if each.host_copy is None]
        rows = [(each.site.key, each.nbytes, 1) for each in allocations]
        is_fragmented = pool.in_use + nbytes <= pool.limit
    else:
        allocations = [each for other in ledger.pools(account) for each in other.allocations()]
        rows = _device_rows(account)
        is_fragmented = account.in_use + nbytes <= account.capacity < account.reserved + nbytes
        is_fragmented |= account.reserved - account.in_use >= nbytes
    head = f"cannot allocate {format_bytes(nbytes)} on {account.id}: {reason}."
    fragments = _fragments(allocations) if is_fragmented and not can_never_fit else []
    libraries = [
        f"{each.library} holds {format_bytes(each.in_use)} and caches {format_bytes(each.cached)}."
        for each in ([] if over_limit else source.library_pools())
        if each.device_id == account.id
    ]
    if not can_never_fit:
        advice += _on_spilling([pool] if over_limit else ledger.pools(account), nbytes, host_shortage)
    return "\n".join([head, *_largest_holders(rows), *libraries, *fragments, advice])


def _on_spilling(pools: list[CachingPool], nbytes: int, host_shortage: str) -> str:
    """What to add to the advice: why these pools could not spill enough, or that spilling would help."""
    spilled = format_bytes(sum(pool.spilled_bytes for pool in pools))
    if host_shortage:
        return f"\nNo more can be spilled, as {host_shortage}. {spilled} is spilled already."
    if not any(pool.spills for pool in pools):
        is_worth_it = could_spill([each for pool in pools for each in pool.allocations()], nbytes)
        return " To keep them all, Pool(spill=True) moves idle buffers to the host." * is_worth_it
    staying = [each for pool in pools if pool.spills for each in pool.allocations() if each.block_size]
    held = _largest_holders([(each.site.key, each.nbytes, 1) for each in staying if not each.is_movable])
    if sum(each.nbytes for each in staying if each.is_movable) >= nbytes and not held:
        return "\nThe buffers cannot be spilled while their work waits for a user event or a graph capture."
    cause = "\nThese cannot be spilled while an array or handle of them lives. Drop those after each use:"
    return "\n".join([cause, *held]) if held else ""


def could_spill(allocations: list[Allocation], nbytes: int) -> bool:
    """Whether `Pool(spill=True)` would make room: the open buffers have enough, leaving out the largest."""
    sizes = [each.nbytes for each in allocations if each.state is State.OPEN and not each.pool.totals.on_host]
    return 0 < nbytes <= sum(sizes) - max(sizes, default=0)


def limit_of(pool: CachingPool) -> Limit:
    guard_bytes = sum(each.extent - each.nbytes for each in pool.allocations())
    return Limit("Pool.limit or DEVMEM_LIMIT", pool.limit, pool.in_use - guard_bytes)


def explain_run_limit(account: Account, nbytes: int, host_shortage: str) -> str:
    in_use, limit = format_bytes(account.in_use + account.external), format_bytes(account.run_limit)
    return "\n".join([
        f"cannot allocate {format_bytes(nbytes)} on {account.id}: {in_use} of the {limit} limit is in use.",
        *_largest_holders(_device_rows(account)),
        "Free what you no longer need, or raise the --limit of devmem run."
        + _on_spilling(ledger.pools(account), nbytes, host_shortage),
    ])  # fmt: skip


def _device_rows(account: Account) -> list[tuple[Line, int, int]]:
    return [(row.key, row.total_bytes, row.total_count) for row in account.read().sites]


def _largest_holders(rows: list[tuple[Line, int, int]]) -> list[str]:
    sizes: Counter[Line] = Counter()
    counts: Counter[Line] = Counter()
    for line, nbytes, count in rows:
        sizes[line] += nbytes
        counts[line] += count
    return [
        f"  {format_bytes(nbytes)} in {plural(counts[line], 'buffer')}  {describe(*line)}"
        for line, nbytes in sizes.most_common(_LINES_SHOWN)
        if nbytes
    ]


def free_beside(allocations: list[Allocation]) -> tuple[int, Counter[Line]]:
    """The free memory that shares a segment with a buffer: in all, and by the line of that buffer."""
    members: dict[Segment, list[Allocation]] = {}
    for each in allocations:
        if (segment := each.segment) is not None:
            members.setdefault(segment, []).append(each)
    total = 0
    by_line: Counter[Line] = Counter()
    for segment, users in members.items():
        free = segment.size - sum(each.block_size for each in users)
        total += free
        by_line.update(dict.fromkeys([each.site.key for each in users], free))
    return total, by_line


def _fragments(allocations: list[Allocation]) -> list[str]:
    total, by_line = free_beside(allocations)
    if not total:
        return []
    return [
        f"Another {format_bytes(total)} is free but fragmented: it lies in smaller pieces, in segments "
        "that cannot go back to the driver while these lines use a part of them.",
        *[
            f"  {format_bytes(free)} kept by {describe(*line)}"
            for line, free in by_line.most_common(_LINES_SHOWN)
            if free
        ],
        "Allocate long-lived buffers before the temporary ones, or from a Pool of their own.",
    ]

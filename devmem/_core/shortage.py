"""Words the out-of-memory error: the request, what refused it, the largest holders and what to try."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from .places import describe
from .sizes import format_bytes, plural

if TYPE_CHECKING:
    from .heap import Heap

_HOLDERS = 5


def explain_shortage(heap: Heap, nbytes: int, limit: int | None) -> str:
    """`limit` is the pool's, if that is what refused the request."""
    account, largest = heap.account, heap.device.info.max_alloc_bytes
    capacity = format_bytes(account.capacity)
    advice = "Close buffers you no longer need, or call devmem.why() to see what holds them."
    if nbytes > min(account.capacity if limit is None else limit, largest):
        advice = "Work on it in pieces, as devmem.batches() does."
    if limit is not None:
        reason = f"{format_bytes(heap.in_use)} of the {format_bytes(limit)} limit is in use"
        advice += " Pool.limit or DEVMEM_LIMIT sets the limit."
    elif nbytes > largest:
        reason = f"the largest single allocation on this {capacity} device is {format_bytes(largest)}"
    elif account.reserved + nbytes > account.capacity:
        reason = f"{format_bytes(account.in_use)} of the device's {capacity} is in use"
    else:
        reason = f"the driver is full, with {format_bytes(account.in_use)} of {capacity} in use by devmem"
        advice += " Other libraries or processes may hold the rest."
    if heap.reserved - heap.in_use >= nbytes:
        reason += f", and the {format_bytes(heap.reserved - heap.in_use)} that is free is in smaller pieces"
    head = f"cannot allocate {format_bytes(nbytes)} on {account.id}: {reason}."
    return "\n".join([head, *_largest_holders(heap, limit is not None), advice])


def _largest_holders(heap: Heap, pool_only: bool) -> list[str]:
    if pool_only:
        rows = [(lease.tally, lease.nbytes, 1) for lease in heap.leases() if lease.tally is not None]
    else:
        rows = [
            (tally, tally.live_bytes + tally.retained_bytes + tally.external_bytes, tally.users)
            for tally in heap.account.tallies()
        ]
    sizes: Counter[tuple[str, int, str]] = Counter()
    counts: Counter[tuple[str, int, str]] = Counter()
    for tally, nbytes, count in rows:
        sizes[tally.file, tally.line, tally.function] += nbytes
        counts[tally.file, tally.line, tally.function] += count
    return [
        f"  {format_bytes(nbytes)} in {plural(counts[line], 'buffer')}  {describe(*line)}"
        for line, nbytes in sizes.most_common(_HOLDERS)
        if nbytes
    ]

"""Chooses how many rows the first batch of `map_batches` has."""

from __future__ import annotations

import gc
import math
from typing import TYPE_CHECKING

from ..._core.pools.host_room import host_room
from ..._diagnostics.room import available_in

if TYPE_CHECKING:
    from ..._core.pools.policy import DevicePool
    from .sources import Rows

_DEVICE_SHARE = 4  # A batch leaves room for a result and two temporaries of its own size.
_HOST_SHARE = 8  # The host holds two batches and two results, which may be larger.
_SMALL_ENOUGH = 1 << 20  # For any host.
_LARGE_ENOUGH = 32 << 20  # A larger batch copies no faster, and delays the overlap of reading and writing.
_ROWS_PER_OVERLAP = 8  # Fewer would spend over a fifth of the work on rows that are cut off.
_NEARLY_FULL = 8


def first_size(sources: list[Rows], rows: int | None, overlap: int, pool: DevicePool) -> int:
    """`rows` is what the caller asked for. It is halved until it fits, so that the host never reads more."""
    sizes = [math.prod(each.shape[1:]) * each.dtype.itemsize for each in sources]
    row_bytes, length = max(sum(sizes), 1), len(sources[0])
    room = _device_room(pool) // row_bytes
    if rows is None:
        on_host = max(host_room() // _HOST_SHARE, _SMALL_ENOUGH) // row_bytes
        # Where the overlap would be most of a batch, it is worth trying one with room for only a result.
        rows = max(room // _DEVICE_SHARE - 2 * overlap, min(room // 2 - 2 * overlap, 2 * overlap))
        rows = max(min(rows, on_host, max(_LARGE_ENOUGH // row_bytes, _ROWS_PER_OVERLAP * overlap)), 1)
    room, rows = min(room, pool.source.info.max_alloc_bytes // max(*sizes, 1)), min(rows, length)
    while rows > 1 and min(rows + 2 * overlap, length) > room:
        rows //= 2
    return rows


def _device_room(pool: DevicePool) -> int:
    """Batches never grow, so garbage that fills the device just now must not decide their size."""
    if (room := available_in(pool)) >= min(pool.limit, pool.policy.account.run_limit) // _NEARLY_FULL:
        return room
    gc.collect()
    return available_in(pool)

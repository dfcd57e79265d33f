"""Counts the memory that CuPy had allocated before tracking began."""

from __future__ import annotations

import weakref
from typing import Any

import cupy
from cupy.cuda import memory

from ..._backends.cuda import cupy_pools
from ..._backends.cuda.pointer import PoolMemory
from ..._core.heap import instances
from ..._core.ledger import KEEPALIVE_ATTRIBUTE, ledger
from ..._native.allocation import Allocation, Keepalive, State

_ROUNDING = 512  # Of CuPy's pool.

_untagged: dict[int, dict[int, Keepalive]] = {}  # By the ids of the memory and of each of its arrays.


def count_existing() -> None:
    """A `MemoryPointer` leads to each piece of memory. The collector does not list the memory itself."""
    arrays: dict[int, list[Any]] = {}
    pieces = {}
    for each in instances(cupy.ndarray, memory.MemoryPointer, memory.MemoryPool):
        if isinstance(each, memory.MemoryPool):
            cupy_pools.tracked[id(each)] = each
        elif isinstance(each, memory.MemoryPointer):
            pieces[id(each.mem)] = each.mem
        elif each.data is not None:  # It is None until the constructor has finished.
            arrays.setdefault(id(each.data.mem), []).append(each)
    not_cupys = (PoolMemory, memory.UnownedMemory, cupy._core.dlpack.DLPackMemory)
    for key, piece in pieces.items():
        if piece is not None and piece.size and not isinstance(piece, not_cupys):
            _count(piece, arrays.get(key, []))


def _count(piece: Any, arrays: list[Any]) -> None:
    earlier = getattr(piece, KEEPALIVE_ATTRIBUTE, None) or getattr(piece, "keepalive", None)
    if earlier is not None and earlier.allocation.state is not State.FREED:
        return
    sizes = [each.nbytes for each in arrays if 0 <= piece.size - each.nbytes < _ROUNDING]
    nbytes = max(sizes, default=piece.size)
    keepalive = ledger.count_existing(cupy_pools.account_of(piece.device_id), nbytes, piece.ptr)
    try:
        setattr(piece, KEEPALIVE_ATTRIBUTE, keepalive)
    except AttributeError:
        # Only a recent CuPy's pooled memory takes attributes. Other memory counts while its present arrays
        # live. Each later view keeps one of those alive, as its base.
        ledger.handle_types[type(piece)] = _allocation_under
        for each in arrays:
            _untagged.setdefault(id(piece), {})[id(each)] = keepalive
            weakref.finalize(each, _forget, id(piece), id(each)).atexit = False


def _allocation_under(piece: Any) -> Allocation | None:
    return next((each.allocation for each in list(_untagged.get(id(piece), {}).values())), None)


def _forget(piece: int, array: int) -> None:
    keepalives = _untagged.get(piece, {})
    keepalives.pop(array, None)
    if not keepalives:
        _untagged.pop(piece, None)

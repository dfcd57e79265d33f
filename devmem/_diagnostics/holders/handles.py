"""Knows the objects that hold an allocation, for a search of the heap."""

from __future__ import annotations

import bisect
import ctypes
import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._backends import pytorch
from ..._core.ledger import KEEPALIVE_ATTRIBUTE, ledger
from ..._core.pools.pinned import pinned_allocation
from ..._native.allocation import Allocation, Keepalive
from .search import BUFFERS, HeapSearch, family

if TYPE_CHECKING:
    from collections.abc import Callable

_CAPSULE = type(datetime.datetime_CAPI)
# The name of a DLPack capsule that nobody has taken yet, and where its structure has the data's address.
_DLPACK_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


class AllocationSearch(HeapSearch):
    """Looks for what holds some allocations: open buffers, keepalives, handles and DLPack consumers."""

    def __init__(self, allocations: list[Allocation], seconds: float) -> None:
        wanted = set(allocations)
        self._borrowers = borrowers = {**ledger.borrower_types, _CAPSULE: _address_in_capsule}
        if (tensor := pytorch.tensor_type()) is not None:
            borrowers |= dict.fromkeys(family(tensor), _address_of_tensor)
        readers: dict[type, Callable[[Any], Any]] = {
            **dict.fromkeys(
                ledger.opaque_holders, lambda value: _kept_by(getattr(value, KEEPALIVE_ATTRIBUTE, None))
            ),
            **{kind: read for base, read in ledger.handle_types.items() for kind in family(base)},
            **dict.fromkeys(BUFFERS, lambda buffer: None if buffer.closed else buffer._allocation),
            **dict.fromkeys(borrowers, _by_address(borrowers, allocations)),
            Keepalive: _kept_by,
            np.ndarray: pinned_allocation,  # NumPy does not show the collector an array's base.
        }
        super().__init__({kind: _among(wanted, read) for kind, read in readers.items()}, seconds)

    def is_borrowed(self, allocation: Allocation) -> bool:
        return type(self.found[allocation]) in self._borrowers


def _by_address(
    borrowers: dict[type, Callable[[Any], int]], allocations: list[Allocation]
) -> Callable[[Any], Allocation | None]:
    """A consumer hides what it holds from the collector. But it tells the address of its data."""
    by_start = {start: each for each in allocations if (start := _address_of(each))}
    starts = sorted(by_start)

    def borrowed_by(consumer: Any) -> Allocation | None:
        address = borrowers[type(consumer)](consumer) if starts else 0
        if not (index := bisect.bisect_right(starts, address)):
            return None
        allocation = by_start[starts[index - 1]]
        return allocation if address < starts[index - 1] + allocation.nbytes else None

    return borrowed_by


def _among(wanted: set[Allocation], read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read_wanted(value: Any) -> Any:
        try:
            allocation = read(value)
        except Exception:  # Another thread is still constructing it.
            return None
        return allocation if allocation in wanted else None

    return read_wanted


def _kept_by(keepalive: object) -> Allocation | None:
    return keepalive.allocation if type(keepalive) is Keepalive else None


def _address_of(allocation: Allocation) -> int:
    """On CUDA. OpenCL's memory has none, and gives 0."""
    segment = allocation.segment
    start = 0 if segment is None else getattr(segment.memory, "ptr", 0)
    return start + allocation.offset if start else allocation.address


def _address_of_tensor(tensor: Any) -> int:
    storage = pytorch.storage_of(tensor)
    return 0 if storage is None else storage.address


def _address_in_capsule(capsule: object) -> int:
    api, argument = ctypes.pythonapi, ctypes.py_object(capsule)
    for name, offset in _DLPACK_OFFSETS.items():
        if api.PyCapsule_IsValid(argument, name):
            get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", api)
            )
            return ctypes.c_size_t.from_address(get(capsule, name) + offset).value
    return 0

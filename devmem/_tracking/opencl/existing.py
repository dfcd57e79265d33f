"""Counts the OpenCL memory that PyOpenCL had made before tracking began."""

from __future__ import annotations

import ctypes
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyopencl as cl
import pyopencl.tools

from ..._backends.opencl.device import MappedSegment
from ..._backends.opencl.listing import account_of, all_devices
from ..._backends.opencl.observer import native
from ..._backends.opencl.observing import existing
from ..._core.heap import instances
from ..._core.ledger import KEEPALIVE_ATTRIBUTE, ledger
from ..._native.allocation import State

if TYPE_CHECKING:
    from ..._core.ledger import Account
    from ..._native.allocation import Keepalive

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FLAG = 0xFF  # A C++ bool is the first byte of its word.
_POOLED = (pyopencl.tools.PooledBuffer, pyopencl.tools.PooledSVM)


def count_existing() -> list[str]:
    """Returns what it could not count."""
    found = existing(cl.MemoryObjectHolder) + existing(cl.SVMAllocation, _POOLED[1], attribute="svm_ptr")
    if not found:
        return []
    wholes = [each.whole for each in instances(native.ObservedMemory, MappedSegment)]
    ours = {each.int_ptr for each in wholes if (state := _state_of(each)) and not state.is_released}
    # SVM does not tell its context, so it goes to the device of the program's first.
    contexts = existing(cl.Context)
    svm_account = partial(account_of, contexts[0].devices[0] if contexts else all_devices()[0])
    handles: dict[int, Any] = {}
    holders: Counter[int] = Counter()
    unreadable = 0
    for each in found:
        if isinstance(each, cl.SVMAllocation):
            native.adopt(each.svm_ptr, 1, True, partial(_count_svm, svm_account(), each.size or 0))
        elif (state := _state_of(each)) is None:
            unreadable += 1
        elif state.is_released:
            pass
        elif isinstance(each, _POOLED):
            _tag(each, svm_account() if isinstance(each, _POOLED[1]) else _account_of(each), state.nbytes)
        elif each.int_ptr not in ours and native.parent_address(each.int_ptr) not in ours:
            handles[each.int_ptr] = each
            holders[each.int_ptr] += 1
    # Parents first, so that each is known with its own holders when a sub-buffer refers to it.
    for address, each in sorted(handles.items(), key=lambda item: bool(native.parent_address(item[0]))):
        native.adopt(address, holders[address], False, partial(ledger.count_existing, _account_of(each)))
    return ["the buffers that PyOpenCL has made already, as their layout is new to devmem"] * bool(unreadable)


def _count_svm(account: Account, nbytes: int, unknown_size: int) -> Keepalive:
    return ledger.count_existing(account, nbytes)


def _tag(pooled: Any, account: Account, nbytes: int) -> None:
    earlier = getattr(pooled, KEEPALIVE_ATTRIBUTE, None)
    if earlier is None or earlier.allocation.state is State.FREED:
        setattr(pooled, KEEPALIVE_ATTRIBUTE, ledger.count_existing(account, nbytes))


def _account_of(memory: Any) -> Account:
    try:
        return account_of(memory.get_info(cl.mem_info.CONTEXT).devices[0])
    except cl.Error:  # On Intel's runtime, memory does not keep its context usable.
        return account_of(all_devices()[0])


class _State(NamedTuple):
    is_released: bool
    nbytes: int = 0


def _state_of(memory: Any) -> _State | None:
    """Whether `release()` was called, and for a pool's memory the size that was asked for.

    After `release()` an object keeps its old handle, any question about which can crash the driver. PyOpenCL
    offers no way to tell, so this reads the flag in its C++ object. The result is None unless the handle is
    found where it is expected, which shows that the layout is the known one.
    """
    address = memory.svm_ptr if isinstance(memory, _POOLED[1]) else memory.int_ptr
    # nanobind stores the distance to the C++ object, or to a pointer to it, after Python's own header.
    start = id(memory) + ctypes.c_int32.from_address(id(memory) + object.__basicsize__).value

    def word(index: int) -> int:
        return ctypes.c_size_t.from_address(start + index * _WORD).value

    if word(2) != address and 0 < start - id(memory) < type(memory).__basicsize__ and word(0):
        start = word(0)
    if word(2) != address:
        return None
    if not isinstance(memory, _POOLED):
        return _State(not word(1) & _FLAG)
    size_at = 5 if isinstance(memory, _POOLED[1]) else 3  # SVM has a queue in between.
    return _State(not word(size_at + 1) & _FLAG, word(size_at))

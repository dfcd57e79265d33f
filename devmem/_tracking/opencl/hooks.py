"""Hooks what the observer cannot see of PyOpenCL: its arrays, and the hits in its pools."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, cast

import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ..._backends.opencl import observing, pyopencl_pools
from ..._backends.opencl.device import FULL
from ..._backends.opencl.listing import account_of, all_devices
from ..._backends.opencl.observer import native
from ..._backends.patching import patch
from ..._core.ledger import KEEPALIVE_ATTRIBUTE, ledger
from ..._native.allocation import track_external
from ..activity import activity_on
from ..decision import decide
from . import diversion
from .existing import count_existing
from .wrappers import array_constructor, pool_method

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack

    from ..._core.ledger import Account

# Each pool's methods that give out memory, and the class of that memory with its methods that give it back.
_POOLS = {
    "MemoryPool": (("__call__", "allocate"), "PooledBuffer", ("release",)),
    "SVMPool": (("__call__",), "PooledSVM", ("release", "enqueue_release")),
}


class _Hooks:
    """The rare cases of the compiled hooks in `wrappers`."""

    construct_pooled = staticmethod(diversion.construct_pooled)

    def __init__(self) -> None:
        self._latest: Account | None = None

    def count_fresh(self, array: Any) -> None:
        """An array has taken its memory straight from the driver."""
        if array.nbytes and (allocation := native.allocation_under(array.base_data.int_ptr)) is not None:
            self._latest = cast("Account", allocation.totals.device)
            seen = activity_on(self._latest)
            seen.fresh_arrays += 1
            seen.fresh_array_bytes += array.nbytes

    def _account(self, theirs: Any, made: Any) -> Account:
        """An SVM pool does not tell its context, so its device is taken to be the last one seen."""
        if (known := pyopencl_pools.accounts.get(id(theirs))) is not None:
            return known
        if isinstance(made, cl.MemoryObjectHolder):
            self._latest = account_of(diversion.context_of(made).devices[0])
        return self._latest or account_of(all_devices()[0])

    def from_pool(self, theirs: Any, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nbytes = _requested(args, kwargs)
        if made is None or not nbytes:
            return made
        account = self._account(theirs, made)
        if (ours := decide(diversion.PoolRequest(account, theirs, made, nbytes))) is not None:
            return ours
        setattr(made, KEEPALIVE_ATTRIBUTE, track_external(account, nbytes))
        pyopencl_pools.note(theirs, account)
        return made

    def pool_failed(
        self, theirs: Any, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if isinstance(error, cl.Error) and error.code in (*FULL, cl.status_code.INVALID_BUFFER_SIZE):
            ledger.note_failure(self._account(theirs, None), _requested(args, kwargs))


def _requested(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The size as it was asked for, and not as the pool rounds it."""
    return int(next(iter([*args, *kwargs.values()])))


def _ending_its_count(original: Callable[..., Any]) -> Callable[..., Any]:
    def release(memory: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(memory, *args, **kwargs)
        vars(memory).pop(KEEPALIVE_ATTRIBUTE, None)
        return result

    return release


def _expecting_a_new_object(original: Callable[..., Any]) -> Any:
    """Code that the observer cannot see may have made the object, at the address of a freed one."""

    def from_int_ptr(int_ptr_value: int, retain: bool = True) -> Any:
        native.expect_a_new_object(int_ptr_value)
        return original(int_ptr_value, retain)

    return staticmethod(from_int_ptr)


def _wrap(
    undo: ExitStack, owner: type, name: str, wrapper: Callable[..., Callable[..., Any]], *args: object
) -> None:
    original = getattr(owner, name)
    patch(undo, owner, name, functools.wraps(original)(wrapper(original, *args)))


_hooks = _Hooks()


def hook_arrays(undo: ExitStack) -> None:
    """For a mode that serves or counts whole arrays. Tracking alone is faster without this."""
    if observing.start():
        _wrap(undo, pyopencl.array.Array, "__init__", array_constructor, _hooks)


def hook(undo: ExitStack) -> list[str]:
    """Hook PyOpenCL, and return what the hooks fail to see."""
    if not observing.start():
        return ["PyOpenCL's memory, as devmem cannot watch OpenCL's calls on this system"]
    native.intercept_with(lambda *fields: decide(diversion.BufferRequest(*fields)))
    undo.callback(native.intercept_with, None)
    undo.callback(pyopencl_pools.forget_all)
    patch(undo, cl.MemoryObject, "from_int_ptr", _expecting_a_new_object(cl.MemoryObject.from_int_ptr))
    for pool, (giving, memory, taking) in _POOLS.items():
        if hasattr(pyopencl.tools, pool):  # SVM needs OpenCL 2.
            for method in giving:
                _wrap(
                    undo, getattr(pyopencl.tools, pool), method, pool_method, _hooks, pyopencl_pools.accounts
                )
            for method in taking:
                _wrap(undo, getattr(pyopencl.tools, memory), method, _ending_its_count)
    return count_existing()

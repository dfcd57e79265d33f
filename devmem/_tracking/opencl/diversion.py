"""Serves a program's own PyOpenCL memory from devmem's pools, for `install(pool=True)` and the sanitizer."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from ..._backends.opencl.listing import account_of
from ..._backends.opencl.observer import native
from ..._core.contexts.pool import registry
from ..._core.ledger import ledger
from ..._core.ordering import releases
from ..._core.pools.trimming import trim_pools
from .wrappers import pooled_buffer

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._core.pools.policy import DevicePool

_IN_HOST_MEMORY = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.ALLOC_HOST_PTR
_ALLOCATOR = 4  # Its place among the arguments of an array's constructor.


def construct_pooled(
    original: Callable[..., None], array: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_plain: bool
) -> None:
    """Run an array's constructor. If it `is_plain`, and so has no allocator, lend it the pool."""
    place = (args[0] if args else kwargs.get("cq")) or kwargs.get("_queue") or kwargs.get("_context")
    if is_plain and isinstance(place, (cl.CommandQueue, cl.Context)):
        queue = place if isinstance(place, cl.CommandQueue) else None

        def allocate(nbytes: int) -> Any:
            return pooled_buffer(_pool_in(place), queue, nbytes, cl.mem_flags.READ_WRITE)

        if len(args) > _ALLOCATOR:
            original(array, *args[:_ALLOCATOR], allocate, *args[_ALLOCATOR + 1 :], **kwargs)
        else:
            original(array, *args, **kwargs | {"allocator": allocate})
        array.allocator = None
    else:
        original(array, *args, **kwargs)
    # The sanitizer can then name the array's elements, and not only its bytes.
    if ledger.sanitizer is not None and isinstance(handle := array.base_data, cl.Buffer):
        allocation = native.allocation_under(handle.int_ptr)
        if allocation is not None and allocation.guards is not None:
            allocation.guards.describe(array.shape, array.dtype)


def guarded_twin(context: cl.Context, nbytes: int, flags: int, content: int = 0) -> Any:
    """A buffer with guard bytes to use in place of a plain one, or None if none could stand for it.

    `content` is the address of the host memory to copy, for a buffer that has the flag for that.
    """
    if flags & _IN_HOST_MEMORY:
        return None
    pool = _pool_in(context)
    twin = pooled_buffer(pool, None, nbytes, flags)
    if flags & cl.mem_flags.COPY_HOST_PTR:
        # Through the whole block, as the flags may forbid the host to write to the twin itself.
        allocation = native.allocation_under(twin.int_ptr)
        assert allocation is not None
        allocation.guards.write(np.asarray((ctypes.c_uint8 * nbytes).from_address(content)))
    return twin


def _pool_in(place: cl.CommandQueue | cl.Context) -> DevicePool:
    before = registry.opened_count
    if isinstance(place, cl.CommandQueue):
        pool = registry.routes.pool_for(place)
    else:
        pool = _roomiest(registry.pool_in(place), place)
    # A program that makes a context in each step would leave a cache behind with every one.
    if registry.opened_count > before:
        trim_pools(each for each in ledger.pools(pool.policy.account) if each is not pool and each.reserved)
    return pool


def _roomiest(usual: DevicePool, context: cl.Context) -> DevicePool:
    """A raw buffer has no queue. In a context of several devices, it starts on the emptiest."""
    devices = context.devices
    if len(devices) == 1 or usual.has_limit:
        return usual
    releases.catch_up()  # It moves what the other devices have used to their books.
    emptiest = min(devices, key=lambda each: account_of(each).in_use)
    if account_of(emptiest) is usual.totals:
        return usual
    return registry.routes.pool_for(cl.CommandQueue(context, emptiest))

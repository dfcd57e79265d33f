"""A request of PyOpenCL's as `decide` sees it, and how devmem's pools serve one."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyopencl as cl

from ..._backends.opencl import pyopencl_pools
from ..._backends.opencl.listing import account_of
from ..._backends.opencl.observer import native
from ..._backends.opencl.observing import AllocatorOutOfMemoryError
from ..._core.contexts.pool import registry
from ..._core.ledger import ledger
from ..._core.ordering import releases
from ..._core.pools.trimming import trim_pools
from ..decision import Request
from .wrappers import pooled_buffer

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyopencl.tools import MemoryPool

    from ..._core.ledger import Account
    from ..._core.pools.policy import DevicePool

_IN_HOST_MEMORY = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.ALLOC_HOST_PTR
_UNGUARDED = "images, SVM, or buffers with USE_HOST_PTR or ALLOC_HOST_PTR"
_ALLOCATOR = 4  # Its place among the arguments of an array's constructor.


class BufferRequest(Request):
    """A new memory object in the context at this address.

    `flags` is None unless it is a plain buffer. `content` is the address of the host memory to copy, for a
    buffer that has the flag for that.
    """

    error, unguarded_kinds = AllocatorOutOfMemoryError, _UNGUARDED

    def __init__(self, account: Account, context: int, nbytes: int, flags: int | None, content: int) -> None:
        self._account, self._context, self._flags, self._content = account, context, flags, content
        self.nbytes = nbytes

    def account(self) -> Account:
        return self._account

    def divert(self) -> Any:
        if self._flags is None:
            return None
        return _guarded_twin(cl.Context.from_int_ptr(self._context), self.nbytes, self._flags, self._content)


class PoolRequest(Request):
    """One of PyOpenCL's pools has `made` this memory, which the program does not have yet."""

    error, unguarded_kinds = AllocatorOutOfMemoryError, _UNGUARDED

    def __init__(self, account: Account, pool: MemoryPool, made: Any, nbytes: int) -> None:
        self._account, self._pool, self._made, self.nbytes = account, pool, made, nbytes

    def account(self) -> Account:
        return self._account

    def divert(self) -> Any:
        if not isinstance(self._made, cl.MemoryObjectHolder):  # Shared virtual memory.
            return None
        return _guarded_twin(context_of(self._made), self.nbytes, self._made.flags)

    def cached_bytes(self) -> int:
        return pyopencl_pools.cached_bytes(self._pool)

    def empty_cache(self) -> None:
        self._pool.free_held()


def context_of(memory: cl.MemoryObjectHolder) -> cl.Context:
    return cast("cl.Context", memory.get_info(cl.mem_info.CONTEXT))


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


def _guarded_twin(context: cl.Context, nbytes: int, flags: int, content: int = 0) -> Any:
    """A buffer with guard bytes to use in place of a plain one, or None if none could stand for it."""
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

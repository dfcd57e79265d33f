"""Serves a program's own PyOpenCL memory from devmem's pools, for `install(pool=True)` and the sanitizer."""

from __future__ import annotations

import gc
import sys
import warnings
from typing import TYPE_CHECKING, Any

import pyopencl as cl
import pyopencl.array

from ..._core.ledger import ledger
from ..._core.pool import registry
from ..._core.pool_policy import caching_pools, trim_pools
from ..._native.allocator import Allocator
from ..patching import patch
from . import program_queues
from .device import AllocatorOutOfMemoryError
from .handles import guard_of, handle_at
from .proxy import class_proxy
from .unhooked import is_devmems

if TYPE_CHECKING:
    from contextlib import ExitStack
    from types import FrameType

    from ..._core.context import ContextPool

ARRAY_CONSTRUCTOR = pyopencl.array.Array.__init__.__code__
_native: Any = cl._cl
_IN_HOST_MEMORY = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.ALLOC_HOST_PTR


class Diversion:
    """It hooks what it needs when it is first used, so that plain tracking pays for none of it."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_started = False

    def array_memory(self, context: cl.Context, nbytes: int, constructor: FrameType) -> Any:
        """For an array that has no allocator, and whose constructor is running in this frame."""
        variables = constructor.f_locals
        queue = variables.get("queue")
        handle = self._allocate(context, queue if isinstance(queue, _native.CommandQueue) else None, nbytes)
        _describe(handle, constructor)
        return handle

    def guarded_twin(self, made: Any, caller: FrameType | None, nbytes: int) -> Any:
        """A buffer with guard bytes to use in place of `made`, or `made` if none could stand for it."""
        if not isinstance(made, cl.MemoryObjectHolder) or made.flags & _IN_HOST_MEMORY:
            return made
        context: Any = made.get_info(cl.mem_info.CONTEXT)
        twin = self._allocate(context, None, nbytes)
        guard = guard_of(twin)
        assert guard is not None
        if made.flags & cl.mem_flags.COPY_HOST_PTR:
            service = self._pool(context, None).device.service_queue()
            service.copy(twin, 0, made, 0, nbytes)
            service.record().synchronize()
        _describe(twin, caller)
        access = made.flags & ~cl.mem_flags.COPY_HOST_PTR
        return twin if access == cl.mem_flags.READ_WRITE else guard.get_sub_region(0, nbytes, access)

    def _allocate(self, context: cl.Context, queue: cl.CommandQueue | None, nbytes: int) -> Any:
        with program_queues.lock:
            self._start()
            pool, queues = self._pool(context, queue), program_queues.of(context)
            if queue is not None:
                queues.add(queue)
            # The sanitizer never reuses a block at once, so it gains nothing from a single queue.
            handle = queues.handle_for(queue) if ledger.sanitizer is None else queues
            return Allocator(pool, handle, lambda: pool, AllocatorOutOfMemoryError)(nbytes)

    def _pool(self, context: cl.Context, queue: cl.CommandQueue | None) -> ContextPool:
        before = len(registry.open_contexts())
        pool = registry.pool_in(context) if queue is None else registry.routes.pool_for(queue)
        # A program that makes a context in each step would leave a cache behind with every one.
        if len(registry.open_contexts()) > before:
            trim_pools(each for each in caching_pools(pool.account) if each is not pool and each.reserved)
        return pool

    def _start(self) -> None:
        if self._is_started:
            return
        self._is_started = True
        self._undo.callback(program_queues.forget_all)
        self._watch_queues()
        self._stand_in_for_whole_buffers()

    def _watch_queues(self) -> None:
        real, real_init = _native.CommandQueue, _native.CommandQueue.__init__

        def construct(*args: Any, **kwargs: Any) -> Any:
            queue = real(*args, **kwargs)
            program_queues.add(queue)
            return queue

        def init(self: Any, *args: Any, **kwargs: Any) -> None:  # For subclasses.
            real_init(self, *args, **kwargs)
            program_queues.add(self)

        init.__wrapped__ = real_init  # type: ignore[attr-defined]
        patch(self._undo, real, "__init__", init)
        proxy = class_proxy(real, construct)
        for module in list(sys.modules.values()):  # Also those that ran `from pyopencl import CommandQueue`.
            names = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
            for name in [name for name, value in dict(names).items() if value is real]:
                if module is not _native:
                    patch(self._undo, module, name, proxy)
        # Reading a queue whose `with` block has ended gives a warning, but that queue may still have work.
        with warnings.catch_warnings(action="ignore"):
            for each in gc.get_objects():
                if issubclass(type(each), real) and not is_devmems(each):
                    program_queues.add(each)

    def _stand_in_for_whole_buffers(self) -> None:
        """devmem's handles are sub-buffers. Two things that a whole buffer can do need help."""
        real_slice, real_from_address = _native.Buffer.__getitem__, _native.MemoryObject.from_int_ptr

        def get_slice(self: Any, index: slice) -> Any:
            if (
                (guard := guard_of(self)) is None
                or not isinstance(index, slice)
                or index.step not in (None, 1)
            ):
                return real_slice(self, index)
            start, stop, _ = index.indices(self.size)
            return guard.get_sub_region(start, stop - start)

        def from_int_ptr(int_ptr_value: int, retain: bool = True) -> Any:
            ours = handle_at(ledger.allocations(), int_ptr_value) if retain else None
            return real_from_address(int_ptr_value, retain) if ours is None else ours

        patch(self._undo, _native.Buffer, "__getitem__", get_slice)
        owner = next(each for each in _native.Buffer.__mro__ if "from_int_ptr" in vars(each))
        patch(self._undo, owner, "from_int_ptr", staticmethod(from_int_ptr))


def _describe(handle: Any, caller: FrameType | None) -> None:
    """Let the sanitizer name an array's elements, and not only its bytes."""
    guard = guard_of(handle)
    if (
        guard is not None
        and guard.allocation.guards is not None
        and caller
        and caller.f_code is ARRAY_CONSTRUCTOR
    ):
        variables = caller.f_locals
        if "shape" in variables and "dtype" in variables:
            guard.allocation.guards.describe(variables["shape"], variables["dtype"])

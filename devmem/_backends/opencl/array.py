"""A PyOpenCL array that raises once its buffer is closed, and reports the queues it is used on."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import pyopencl as cl
import pyopencl.array

from ..._core.gate import gate

if TYPE_CHECKING:
    import numpy as np

    from ..._core.arena import Allocator
    from ..._core.lease import Grip, Lease

_PYOPENCL = (os.path.dirname(cl.__file__), "<pyopencl invoker", "<generated")  # And its generated callers.


class Array(pyopencl.array.Array):
    """PyOpenCL makes views and results with the class of their source, so all of them come through here.

    A view of an open buffer reaches the handle through the buffer's grip, which `close` empties.
    A result of arithmetic holds its handle itself, and so stays valid.
    """

    _grip: Grip | None = None
    _lease: Lease | None = None

    @classmethod
    def over(cls, grip: Grip, shape: tuple[int, ...], dtype: np.dtype[Any], allocator: Allocator) -> Self:
        handle, queue = grip.handle, grip.lease.check().queue
        strides: list[int] = []
        step = dtype.itemsize
        for length in reversed(shape):
            strides.insert(0, step)
            step *= max(length, 1)
        array = cls(
            None, shape, dtype, allocator=allocator, data=handle, strides=tuple(strides), _fast=True,
            _size=grip.lease.nbytes // (dtype.itemsize or 1), _context=queue.context, _queue=queue,
        )  # fmt: skip
        array._grip, array._lease, array._handle = grip, grip.lease, None
        return array

    @property
    def base_data(self) -> Any:
        lease, grip = self._lease, self._grip
        if lease is None:
            return self._handle
        handle = self._handle if grip is None else grip.handle
        if gate.forked:
            gate.check_fork()
        if grip is not None and lease.closed_at is not None:
            raise lease.released()
        # Every operation reads this property just before it enqueues, but nothing passes on its queue:
        # not `queue=` on a method, a reduction or a kernel, nor the queue of the other operand.
        frame = sys._getframe(1)
        file = frame.f_code.co_filename
        if grip is None and file[:1] == "<" and self.queue is not None and __debug__:
            return handle  # The common case: a generated kernel caller, which asserts the array's queue.
        if file.startswith(_PYOPENCL):
            names: Any = frame.f_locals
            names[id(lease)] = handle  # Held to the end of that call, against a racing close.
            queue = names.get("queue") or getattr(names.get("repr_vec"), "queue", None)
            if isinstance(queue, cl.CommandQueue):
                _used_on(lease, queue, again=queue is not self.queue)
        return handle

    @base_data.setter
    def base_data(self, handle: Any) -> None:
        lease = self._lease = getattr(handle, "_devmem_lease", None)
        grip = self._grip = lease and lease.grip
        self._handle = handle if grip is None else None
        if lease is not None and self.queue is not None:
            _used_on(lease, self.queue, again=False)

    def map_to_host(self, *args: Any, **kwargs: Any) -> Any:
        handle = self.base_data
        result = super().map_to_host(*args, **kwargs)
        host = result[0] if isinstance(result, tuple) else result
        weakref.finalize(host, _unmap, host.base, handle).atexit = False
        return result


def _used_on(lease: Lease, queue: cl.CommandQueue, *, again: bool) -> None:
    """An array's own queue waits only the first time, or two queues could never overlap."""
    own = lease.lane
    if own is not None and queue is not own.queue:
        lane = lease.heap.device.lane(queue)
        if again or lane not in (lease.others or ()):
            lease.use(lane)


def _unmap(mapping: Any, handle: object) -> None:
    """Queue the unmap, which may write back, before `handle` goes and the block can be reused."""
    if not gate.forked:
        with suppress(cl.Error):  # The user has released it.
            mapping.release()


def lease_of(value: object) -> Lease | None:
    if isinstance(value, Array):
        return value._lease
    if isinstance(value, pyopencl.array.Array):
        value = value.base_data
    return getattr(value, "_devmem_lease", None) if isinstance(value, cl.MemoryObjectHolder) else None

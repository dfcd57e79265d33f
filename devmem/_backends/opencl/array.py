"""A PyOpenCL array that raises once its buffer is closed, and reports the queues it is used on."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import pyopencl as cl
import pyopencl.array

from ..._core.gate import gate
from .handles import read_handle, store_handle

if TYPE_CHECKING:
    import numpy as np

    from ..._core.arena import Allocator
    from ..._core.lease import Grip, Lease


class Array(pyopencl.array.Array):
    """PyOpenCL makes views and results with the class of their source, so all of them come through here.

    Views raise once their buffer is closed. A result of arithmetic holds its own handle, and stays valid.
    """

    _devmem: tuple[Lease | None, Grip | None, Any]  # The last is the handle, where there is no grip.
    base_data: Any = property(read_handle, store_handle)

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
        array._devmem = (grip.lease, grip, None)
        return array

    def map_to_host(self, *args: Any, **kwargs: Any) -> Any:
        handle = self.base_data
        result = super().map_to_host(*args, **kwargs)
        host = result[0] if isinstance(result, tuple) else result
        weakref.finalize(host, _unmap, host.base, handle).atexit = False
        return result


def _unmap(mapping: Any, handle: object) -> None:
    """Queue the unmap, which may write back, before `handle` goes and the block can be reused."""
    if not gate.forked:
        with suppress(cl.Error):  # The user has released it.
            mapping.release()


def lease_of(value: object) -> Lease | None:
    if isinstance(value, Array):
        return value._devmem[0]
    if isinstance(value, pyopencl.array.Array):
        value = value.base_data
    return getattr(value, "_devmem_lease", None) if isinstance(value, cl.MemoryObjectHolder) else None

"""A PyOpenCL array that raises once its buffer is closed, and reports the queues it is used on."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyopencl as cl
import pyopencl.array

from ..._core.backend import DeviceArray, Region
from ..._core.ledger import ledger
from .handles import BaseData, guard_of
from .queue import OpenCLQueue

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._native.allocation import RevocableHandle
    from ..._native.allocator import Allocator


class Array(pyopencl.array.Array):
    """PyOpenCL makes views and results with the class of their source, so all of them come through here.

    Views raise once their buffer is closed. A result of arithmetic holds its own handle, and stays valid.
    """

    _devmem: object  # What `base_data` stores: a `RevocableHandle`, or a handle that is not devmem's.
    base_data: Any = BaseData()

    @classmethod
    def over(
        cls,
        memory: RevocableHandle,
        offset: int,
        queue: cl.CommandQueue,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        allocator: Allocator,
    ) -> Self:
        strides: list[int] = []
        step = dtype.itemsize
        for length in reversed(shape):
            strides.insert(0, step)
            step *= max(length, 1)
        array = cls(
            None, shape, dtype, allocator=allocator, data=memory.get(), strides=tuple(strides), _fast=True,
            offset=offset, _size=math.prod(shape), _context=queue.context, _queue=queue,
        )  # fmt: skip
        array._devmem = memory  # Also for an empty buffer, which has no handle to lead to it.
        return array

    def map_to_host(self, *args: Any, **kwargs: Any) -> Any:
        handle = self.base_data
        result = super().map_to_host(*args, **kwargs)
        host = result[0] if isinstance(result, tuple) else result
        weakref.finalize(host, _unmap, host.base, handle).atexit = False
        return result


def _unmap(mapping: Any, handle: object) -> None:
    """Queue the unmap, which may write back, before `handle` goes and the block can be reused."""
    if not ledger.forked:
        with suppress(cl.Error):  # The user has released it.
            mapping.release()


def device_array(array: Any) -> DeviceArray | NDArray[Any]:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    handle, queue = array.base_data, array.queue or cl.CommandQueue(array.context)
    if array.events:
        cl.enqueue_barrier(queue, wait_for=array.events)
    if not isinstance(handle, cl.MemoryObjectHolder):  # Shared virtual memory.
        return np.asarray(array.get(queue))
    guard, ours = guard_of(handle), OpenCLQueue(queue)
    region = Region(
        queue.context.int_ptr, ours, handle, array.offset, array.nbytes, guard.allocation if guard else None
    )
    return (
        DeviceArray(region, array.shape, array.dtype) if array.flags.c_contiguous else _gather(array, region)
    )


def _gather(array: Any, region: Region) -> NDArray[Any]:
    """PyOpenCL cannot copy a strided array, so this downloads the bytes that it spans."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    span = np.empty(high - low + array.dtype.itemsize, np.uint8)
    region.queue.download(span, region.handle, region.offset + low)
    return np.ndarray(array.shape, array.dtype, span, -low, array.strides)

"""A PyOpenCL array that raises once its buffer is closed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyopencl as cl
import pyopencl.array

from ..._core.backend import DeviceArray, Region
from ..._native.allocation import State
from .handles import BaseData
from .observer.native import allocation_under
from .queue import OpenCLQueue

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._native.allocation import Allocator, RevocableHandle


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
        context: cl.Context,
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
            offset=offset, events=memory.shared_events(), _size=math.prod(shape), _context=context,
            _queue=queue,
        )  # fmt: skip
        array._devmem = memory  # Also for an empty buffer, which has no handle to lead to it.
        return array


def device_array(array: Any) -> DeviceArray | NDArray[Any]:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    handle, queue = array.base_data, array.queue or cl.CommandQueue(array.context)
    if not isinstance(handle, cl.MemoryObjectHolder):  # Shared virtual memory.
        return np.asarray(array.get(queue))
    allocation = allocation_under(handle.int_ptr)
    if allocation is not None and allocation.state is State.EXTERNAL:
        allocation = None
    if allocation is None and array.events:
        cl.enqueue_barrier(queue, wait_for=array.events)
    region = Region(queue.context.int_ptr, OpenCLQueue(queue), handle, array.offset, array.nbytes, allocation)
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

"""The CuPy back end: finds devices and opens them. CUDA has one context per device, which is never reset."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.backend import DeviceArray, DeviceState, Region
from ..._core.errors import NoDeviceError
from .. import pytorch
from . import cupy_pools, graphs, stream_hooks
from .device import CudaDevice
from .driver import BesideCaptures, devices_in_use, on_device
from .listing import describe
from .pointer import PoolMemory
from .stream import is_stream, stream_at, stream_for

if TYPE_CHECKING:
    from collections.abc import Hashable

    import numpy as np

    from ..._core.backend import DeviceInfo

# The names that PyTorch, the runtime, the driver, and libraries such as cuFFT give to a failed allocation.
_SHORTAGE = re.compile("OutOfMemoryError|cudaErrorMemoryAllocation|OUT_OF_MEMORY|ALLOC(ATION)?_FAILED")

is_queue = is_stream
library_pools = cupy_pools.library_pools


def devices() -> list[DeviceInfo]:
    if runtime.is_hip:
        raise NoDeviceError(
            "cuda: this CuPy is built for ROCm, whose streams and DLPack devices devmem does not handle. "
            "Use the card through OpenCL, with devmem's opencl extra and DEVMEM_DEVICE=opencl."
        )
    return [describe(index) for index in range(runtime.getDeviceCount())]


def default_key() -> Hashable:
    return runtime.getDevice()


def choose(index: int | None) -> tuple[int, Any]:
    return runtime.getDevice() if index is None else index, None


def has_programs_context() -> bool:
    return False


def moved_to(device: object) -> None:
    return None


def key_of(native: Any) -> Hashable | None:
    if isinstance(native, cupy.cuda.Device):
        return native.id
    if is_stream(native):
        return native.device_id if native.device_id >= 0 else default_key()
    return None


def open(key: Any, native: Any) -> CudaDevice:
    return CudaDevice(key)


def aliases(device: CudaDevice) -> list[Hashable]:
    return []


def device_array(value: Any) -> DeviceArray:
    index = int(value.__dlpack_device__()[1])
    if (dense := pytorch.as_dense(value)) is not None:
        return _tensor(*dense, index)
    with on_device(index):
        # Importing by DLPack makes the current stream wait for the producer's.
        array = value if isinstance(value, cupy.ndarray) else cupy.from_dlpack(value)
        if not array.flags.c_contiguous:
            array = cupy.ascontiguousarray(array)
        stream = cupy.cuda.get_current_stream()
    memory = array.data.mem
    keepalive = memory.keepalive if isinstance(memory, PoolMemory) else None
    queue = stream_for(stream, index)
    region = Region("cuda", queue, array.data, 0, array.nbytes, keepalive.allocation if keepalive else None)
    return DeviceArray(region, array.shape, array.dtype, is_ordered=isinstance(value, cupy.ndarray))


def _tensor(tensor: Any, dtype: np.dtype[Any], index: int) -> DeviceArray:
    """DLPack would hide PyTorch's stream, on which the next write to the tensor must wait for our copy."""
    stream, nbytes = pytorch.current_stream(index), tensor.numel() * dtype.itemsize
    assert stream is not None
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor, index)
    queue = stream_at(stream.address, index)
    region = Region("cuda", queue, cupy.cuda.MemoryPointer(memory, 0), 0, nbytes, None)
    return DeviceArray(region, tuple(tensor.shape), dtype)


def device_state(device_id: str) -> DeviceState:
    index = int(device_id.partition(":")[2])
    if index not in devices_in_use():
        return DeviceState(None, None, False)
    with on_device(index), BesideCaptures():
        return DeviceState(runtime.memGetInfo()[0], cupy_pools.room_under_limit(), True)


def is_out_of_memory(error: Exception) -> bool:
    kind = type(error)
    if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        return True
    is_theirs = kind.__module__.partition(".")[0] in ("cupy", "cupy_backends", "torch")
    return is_theirs and bool(_SHORTAGE.search(f"{kind.__name__} {error}"))


def open_accounts() -> None:
    for index in devices_in_use():
        cupy_pools.account_of(index)


def trim_caches() -> int:
    graphs.ongoing()  # So that no capture that has ended keeps its stream.
    for history in list(stream_hooks.current_queues.values()):
        history.trim()
    return sum(cupy_pools.trim_library(index) for index in devices_in_use())


def clear_plan_caches() -> None:
    for index in devices_in_use():
        cupy_pools.clear_plans(index)

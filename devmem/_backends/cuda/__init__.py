"""The CuPy back end: finds devices and opens them. CUDA has one context per device, which is never reset."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.gate import gate
from .device import CudaDevice, describe, trim_library
from .lane import is_stream

if TYPE_CHECKING:
    from collections.abc import Hashable

    from ..._core.backend import DeviceInfo

is_queue = is_stream


def devices() -> list[DeviceInfo]:
    return [describe(index) for index in range(runtime.getDeviceCount())]


def default_key() -> Hashable:
    return runtime.getDevice()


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


def _devices_in_use() -> list[int]:
    """Asks the driver directly: the runtime would start it, and make a context on each device it visits."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return _devices_by_runtime()
    count, device, flags, active = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):  # The driver has not been started.
        return _devices_by_runtime() if gate.driver_loaded else []
    return [
        index
        for index in range(count.value)
        if not driver.cuDeviceGet(ctypes.byref(device), index)
        and not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        and active.value
    ]


def _devices_by_runtime() -> list[int]:
    try:
        return list(range(runtime.getDeviceCount()))
    except runtime.CUDARuntimeError:  # CuPy is imported but has no driver, and so no cache.
        return []


def pooled_bytes() -> int:
    return cupy.get_default_memory_pool().used_bytes() if _devices_in_use() else 0


def trim_caches() -> int:
    return sum(trim_library(index) for index in _devices_in_use())

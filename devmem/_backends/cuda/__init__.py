"""The CuPy back end: finds devices and opens them. CUDA has one context per device, which is never reset."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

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


def _has_context(index: int) -> bool:
    """False if the device was never used. Switching to it would make a context of some hundred MiB."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return True
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int(1)
    if not driver.cuDeviceGet(ctypes.byref(device), index):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def trim_caches() -> int:
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError:  # CuPy is imported but has no driver, and so no cache.
        return 0
    return sum(trim_library(index) for index in range(count) if _has_context(index))

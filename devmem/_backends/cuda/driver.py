"""The few calls that go to the CUDA driver itself: for contexts, graphs and host functions.

The runtime makes a context on every device that it visits, and each takes some hundred MiB of the card.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import cupy
from cupy.cuda import runtime

from ..._core.ledger import ledger

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from .callbacks import Callback

_CAPTURE_MODE_RELAXED = 2
_CAPTURE_IS_ACTIVE = _NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1

_handles: dict[int, int] = {}  # The driver's own for each device, once it has started.


@functools.cache
def _driver(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL | None:
    try:
        return kind("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def devices_in_use() -> list[int]:
    """The devices on which this process has a context. Asking does not start the driver."""
    # These quick calls keep the GIL. The sampler makes them often, and beside a loop of small kernels,
    # winning the GIL back takes it about 5 ms and slows the loop for as long.
    driver = _driver(ctypes.PyDLL)
    if driver is None:
        return _all_devices()
    if not _handles:
        count, device = ctypes.c_int(), ctypes.c_int()
        if driver.cuDeviceGetCount(ctypes.byref(count)):  # The driver has not been started.
            return _all_devices() if ledger.driver_loaded else []
        _handles.update(
            {
                index: device.value
                for index in range(count.value)
                if not driver.cuDeviceGet(ctypes.byref(device), index)
            }
        )
    active = ctypes.c_int()
    results = ctypes.byref(ctypes.c_uint()), ctypes.byref(active)
    ask = driver.cuDevicePrimaryCtxGetState
    return [index for index, device in _handles.items() if not ask(device, *results) and active.value]


def _all_devices() -> list[int]:
    try:
        return list(range(runtime.getDeviceCount()))
    except runtime.CUDARuntimeError:  # CuPy is imported but has no driver.
        return []


@functools.cache
def _primary_context(driver: ctypes.CDLL, index: int) -> ctypes.c_void_p:
    """The context that the runtime uses for a device. It is null if the driver refuses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if not driver.cuDeviceGet(ctypes.byref(device), index):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return context


class _Bound:
    """Gives a thread that has no context one, for a ``with`` block."""

    def __init__(self, driver: ctypes.CDLL, context: ctypes.c_void_p) -> None:
        self._driver, self._context = driver, context

    def __enter__(self) -> None:
        self._driver.cuCtxSetCurrent(self._context)

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxSetCurrent(None)


def on_device(index: int) -> AbstractContextManager[object]:
    """Make a device current for a ``with`` block."""
    return nullcontext() if runtime.getDevice() == index else switch_to(index)


def switch_to(index: int) -> AbstractContextManager[object]:
    # A new thread has no context, and counts as being on device 0. If CuPy switched it to another device, it
    # would switch back to 0 afterwards, and so make a context on a card that the program never uses.
    driver, current = _driver(), ctypes.c_void_p()
    is_unbound = driver is not None and not driver.cuCtxGetCurrent(ctypes.byref(current)) and not current
    if driver is not None and is_unbound and index != 0 and (context := _primary_context(driver, index)):
        return _Bound(driver, context)
    return cupy.cuda.Device(index)


class BesideCaptures:
    """A ``with`` block for calls that have nothing to do with any graph that is being captured.

    While a stream captures, CUDA as a rule forbids every thread to allocate, free, poll or wait, and such a
    call ruins the capture. A thread in the "relaxed" capture mode is exempt.
    """

    def __enter__(self) -> None:
        self._mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        self._exchange()

    def __exit__(self, *exception: object) -> None:
        self._exchange()

    def _exchange(self) -> None:
        if (driver := _driver()) is not None:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(self._mode))


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise cupy.cuda.driver.CUDADriverError(status)


def _pointers(*addresses: int) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(each) for each in addresses]


def record_all_work(index: int, event: int) -> bool:
    """Record the work on all of a device's streams. Returns False for a driver before CUDA 12.5."""
    driver = _driver()
    if driver is None or not hasattr(driver, "cuCtxRecordEvent"):
        return False
    return not driver.cuCtxRecordEvent(_primary_context(driver, index), ctypes.c_void_p(event))


def call_on_stream(stream: int, callback: Callback) -> None:
    """CuPy's own call for this takes a Python function, which would need the GIL."""
    try:
        _call("cuLaunchHostFunc", *_pointers(stream, callback.function, callback.argument))
    except RuntimeError:
        callback.cancel()
        raise


class CaptureInfo(NamedTuple):
    id: int
    graph: int


def capture_on(stream: int) -> CaptureInfo | None:
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    results = map(ctypes.byref, (status, number, graph))
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results, None, None)
    return CaptureInfo(number.value, graph.value or 0) if status.value == _CAPTURE_IS_ACTIVE else None


def call_when_destroyed(graph: int, callback: Callback) -> None:
    made, destructor = ctypes.c_void_p(), _pointers(callback.argument, callback.function)
    _call("cuUserObjectCreate", ctypes.byref(made), *destructor, 1, _NO_DESTRUCTOR_SYNC)
    _call("cuGraphRetainUserObject", ctypes.c_void_p(graph), made, 1, _MOVE_REFERENCE)

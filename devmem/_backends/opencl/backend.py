"""The PyOpenCL back end: finds devices and opens or adopts contexts."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ..._core.backend import DeviceState
from ..._core.errors import NoDeviceError
from . import adoption, array, observing, pyopencl_pools
from .device import FULL, OpenCLDevice
from .listing import all_devices, describe, root_of
from .observer.native import as_devmem

if TYPE_CHECKING:
    from collections.abc import Hashable

    from ..._core.backend import DeviceInfo

device_array = array.device_array
library_pools = pyopencl_pools.library_pools


def devices() -> list[DeviceInfo]:
    return [describe(device) for device in all_devices()]


def default_key() -> Hashable:
    choice = os.environ.get("PYOPENCL_CTX", "").strip()
    if not choice:
        return None
    try:
        return all_devices().index(cl.choose_devices(interactive=False, answers=choice.split(":"))[0])
    except (cl.Error, RuntimeError) as error:
        listed = "; ".join(map(str, devices()))
        raise NoDeviceError(
            f"PYOPENCL_CTX={choice!r} names no device ({error}). There are: {listed}."
        ) from error


def choose(index: int | None) -> tuple[int, Any]:
    observing.start()
    found = all_devices()
    native = adoption.programs_own(index)
    if index is None and native is None:
        index = next((number for number, each in enumerate(found) if each.type & cl.device_type.GPU), 0)
        native = adoption.programs_own(index) if len(found) > 1 else None
    if isinstance(native, cl.Context):  # It has no queue on that device.
        on_device = [each for each in native.devices if index in (None, found.index(root_of(each)))]
        native = cl.CommandQueue(native, on_device[0])
    if index is None:
        assert native is not None
        index = found.index(root_of(native.device))
    return index, native


def has_programs_context() -> bool:
    return bool(adoption.held_by_the_program(None)[0])


def moved_to(device: OpenCLDevice) -> cl.CommandQueue | None:
    return adoption.queue_in_place_of(device.native_key, int(device.info.id.partition(":")[2]))


def key_of(native: Any) -> Hashable | None:
    # A context holds what it adopted, so the driver cannot reuse an address while it is a key.
    if isinstance(native, (cl.Context, cl.CommandQueue)):
        return ("queue" if is_queue(native) else "context", native.int_ptr)
    return None


def is_queue(native: Any) -> bool:
    return isinstance(native, cl.CommandQueue)


def open(key: Any, native: Any) -> OpenCLDevice:
    observing.start()
    if is_queue(native):
        return OpenCLDevice(native.context, native, adopted=True)
    context = as_devmem(cl.Context, [all_devices()[key]]) if native is None else native
    return OpenCLDevice(context, cl.CommandQueue(context, context.devices[0]), adopted=native is not None)


def aliases(device: OpenCLDevice) -> list[Hashable]:
    return [key_of(device.handle), key_of(device.queue().handle)]


def device_state(device_id: str) -> DeviceState:
    return DeviceState(None, None, False)  # OpenCL tells none of it.


def is_out_of_memory(error: Exception) -> bool:
    codes = (*FULL, cl.status_code.INVALID_BUFFER_SIZE)
    return isinstance(error, cl.MemoryError) or (isinstance(error, cl.Error) and error.code in codes)


def open_accounts() -> None:
    pass  # Making a context has done it.


def trim_caches() -> int:
    return 0  # PyOpenCL has no pool but those that a program makes, and they are the program's to empty.


def clear_plan_caches() -> None:
    pass

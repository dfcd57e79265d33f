"""Numbers the OpenCL devices of all platforms, and says what each one is."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import pyopencl as cl

from ..._core.backend import DeviceInfo
from ..._core.ledger import ledger
from ..meters import DRM, RESIDENT, nvidia_meter

if TYPE_CHECKING:
    from ..._core.backend import Meter
    from ..._core.ledger import Account


@functools.cache
def all_devices() -> list[cl.Device]:
    found: list[cl.Device] = []
    for platform in cl.get_platforms():
        with suppress(cl.Error):  # A platform whose hardware is absent must not hide the others.
            found += platform.get_devices()
    return found


def root_of(device: cl.Device) -> cl.Device:
    """A sub-device shares its parent's memory."""
    while device not in all_devices():
        device = cast("cl.Device", device.get_info(cl.device_info.PARENT_DEVICE))
    return device


def account_of(device: cl.Device) -> Account:
    return ledger.account(describe(device), meter(device))


def describe(device: cl.Device) -> DeviceInfo:
    device = root_of(device)
    index = all_devices().index(device)
    return DeviceInfo(
        f"opencl:{index}", device.name.strip(), device.global_mem_size, device.max_mem_alloc_size
    )


def meter(device: cl.Device) -> Meter | None:
    if device.type & cl.device_type.CPU:
        return RESIDENT
    if "cl_nv_device_attribute_query" not in device.extensions:
        return DRM
    try:
        names = ("PCI_DOMAIN_ID_NV", "PCI_BUS_ID_NV", "PCI_SLOT_ID_NV")
        return nvidia_meter(*[device.get_info(getattr(cl.device_info, name)) for name in names])
    except (cl.Error, AttributeError):
        return None

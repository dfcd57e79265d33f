"""Finds the account of a device that a library has used, whichever OpenCL loader that library has."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ...._core.backend import DeviceInfo
from ...._core.ledger import ledger
from ...meters import DRM, RESIDENT, nvidia_meter

if TYPE_CHECKING:
    from collections.abc import Callable

    from ...._core.backend import Meter
    from ...._core.ledger import Account
    from .native import Loader

# OpenCL's names for what is asked of a device.
_TYPE, _MAX_MEM_ALLOC_SIZE, _GLOBAL_MEM_SIZE, _NAME, _PARENT_DEVICE = 0x1000, 0x1010, 0x101F, 0x102B, 0x1042
_NVIDIA_PCI = (0x400A, 0x4008, 0x4009)  # The domain, the bus and the slot.
_TYPE_CPU = 2

# Once PyOpenCL is hooked: the addresses of its devices, whose order gives each its id.
numbered: list[Callable[[], list[int]]] = []


def account_of(loader: Loader, device: int) -> tuple[Account, bool]:
    """The account, and whether the address will always stand for it, which a sub-device's does not."""

    def number(name: int) -> int:
        return int.from_bytes(loader.device_info(root, name), sys.byteorder)

    root = device
    while parent := number(_PARENT_DEVICE):  # A sub-device shares its parent's memory.
        root = parent
    known = list(
        dict.fromkeys([*[each for listing in numbered for each in listing()], *loader.devices(), root])
    )
    name = loader.device_info(root, _NAME).decode(errors="replace").strip("\0").strip()
    info = DeviceInfo(
        f"opencl:{known.index(root)}", name, number(_GLOBAL_MEM_SIZE), number(_MAX_MEM_ALLOC_SIZE)
    )
    meter: Meter | None = RESIDENT if number(_TYPE) & _TYPE_CPU else DRM
    if meter is DRM and loader.device_info(root, _NVIDIA_PCI[1]):
        meter = nvidia_meter(*map(number, _NVIDIA_PCI))
    return ledger.account(info, meter), root == device

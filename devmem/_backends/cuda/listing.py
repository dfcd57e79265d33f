"""What a CUDA device is, and how to measure it. Asking makes no context on it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from cupy.cuda import runtime

from ..._core.backend import DeviceInfo
from ..meters import nvidia_meter

if TYPE_CHECKING:
    from ..._core.backend import Meter


@functools.cache
def _properties(index: int) -> dict[str, Any]:
    return runtime.getDeviceProperties(index)


@functools.cache
def describe(index: int) -> DeviceInfo:
    total = _properties(index)["totalGlobalMem"]
    return DeviceInfo(f"cuda:{index}", _properties(index)["name"].decode(), total, total)


def meter(index: int) -> Meter:
    return nvidia_meter(*[_properties(index)[name] for name in ("pciDomainID", "pciBusID", "pciDeviceID")])

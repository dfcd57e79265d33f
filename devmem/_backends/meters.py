"""What the system says this process uses on a device, apart from devmem's books."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any

import psutil

_process = functools.lru_cache(1)(psutil.Process)


class ResidentMeter:
    """A CPU device's memory is the process's own."""

    def process_bytes(self) -> int | None:
        return int(_process(os.getpid()).memory_info().rss)


RESIDENT = ResidentMeter()


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


class NvidiaMeter:
    """NVML's per-process figure. Under Windows' WDDM and in most containers there is none."""

    def __init__(self, bus_id: str) -> None:
        self._bus_id = bus_id
        self.caches: dict[str, Any] = {}  # By back end: a call that gives the bytes its library caches.

    def process_bytes(self) -> int | None:
        nvml = _nvml()
        if nvml is None:
            return None
        try:
            device = nvml.nvmlDeviceGetHandleByPciBusId(self._bus_id)
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(device)
            used = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
            if not used or None in used:
                return None
            return int(sum(used) - sum(cached() for cached in self.caches.values()))
        except Exception:
            return None


@functools.cache
def nvidia_meter(domain: int, bus: int, slot: int) -> NvidiaMeter:
    """One meter per card, as CUDA and OpenCL on the same card share NVML's figure."""
    return NvidiaMeter(f"{domain:08x}:{bus:02x}:{slot:02x}.0")


def all_nvidia_bytes() -> int:
    """NVML's figure over every card, also those that the program uses without telling devmem."""
    nvml, total = _nvml(), 0
    with suppress(Exception):
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            card = nvml.nvmlDeviceGetPciInfo(nvml.nvmlDeviceGetHandleByIndex(index))
            total += nvidia_meter(card.domain, card.bus, card.device).process_bytes() or 0
    return total

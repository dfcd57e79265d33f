"""What the system says this process uses on a device, apart from devmem's books. It needs no NumPy."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from .._core.backend import Meter

_DRM_FIGURE = re.compile(
    r"^drm-(resident|memory|total)-(?!cycles)(\S+):\s*(\d+)(?: ([KM])iB)?\s*$", re.MULTILINE
)
_DRM_CLIENT = re.compile(r"^drm-(?:client-id|pdev):\s*(\S+)", re.MULTILINE)
_CPU_DRIVERS = ("/libpocl", "/libintelocl", "\\pocl", "\\intelocl64.dll")
_NVIDIA_DRIVERS = ("/libcuda.so", "/libnvidia-opencl", "\\nvcuda.dll", "\\nvopencl64.dll")


class ResidentMeter:
    """A CPU device's memory is the process's own."""

    name = "the CPU device"
    counts_host_memory = True
    is_slow = False

    def process_bytes(self) -> int | None:
        if sys.platform != "linux":
            import psutil

            memory = psutil.Process().memory_info()
            # Windows' working set has the pages of files, and shrinks whenever the system wants room. There
            # `vms` is the private memory that the process has committed.
            return int(memory.vms if sys.platform == "win32" else memory.rss)
        # Read directly, as `devmem run` asks a thousand times a second. Pages of files are left out: they
        # are libraries and mapped data, which the system can drop by itself.
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, of_files = file.read(200).split()[:3]
        return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")

    def card_bytes(self) -> None:
        return None

    def obstacle(self) -> None:
        return None


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("fordblks", ctypes.c_size_t), ("keepcost", ctypes.c_size_t))


@functools.cache
def _mallinfo() -> Any:
    call = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if call is not None:
        call.restype = _MallocInfo
    return call


def malloc_free_bytes() -> int:
    """Memory that was freed, and that glibc keeps. It is resident, but no leak. Elsewhere this gives 0."""
    return 0 if _mallinfo() is None else int(_mallinfo()().fordblks)


class DrmMeter:
    """Linux's usage figures for AMD and Intel GPUs, summed over all of them."""

    name = "the GPU"
    counts_host_memory = False
    is_slow = True

    def __init__(self, process: str = "/proc/self") -> None:
        self._process = process

    def process_bytes(self) -> int | None:
        if sys.platform != "linux":
            return None
        texts = []
        with suppress(OSError):  # /proc is not mounted.
            for number in os.listdir(f"{self._process}/fd"):
                with suppress(OSError):  # It was closed meanwhile.
                    if os.readlink(f"{self._process}/fd/{number}").startswith("/dev/dri/"):
                        with open(f"{self._process}/fdinfo/{number}", encoding="latin-1") as file:
                            texts.append(file.read())
        return _drm_bytes(texts)

    def card_bytes(self) -> None:
        return None

    def obstacle(self) -> str | None:
        return "the system gives no figure for this GPU" if self.process_bytes() is None else None


def _drm_bytes(texts: Iterable[str]) -> int | None:
    """The format is in the kernel's Documentation/gpu/drm-usage-stats.rst."""
    clients = {}
    for text in texts:
        figures: dict[str, dict[str, int]] = {}
        for kind, region, number, unit in _DRM_FIGURE.findall(text):
            figures.setdefault(kind, {})[region] = int(number) << {"": 0, "K": 10, "M": 20}[unit]
        # "memory" is amdgpu's older word for "resident".
        if regions := figures.get("resident") or figures.get("memory") or figures.get("total"):
            # An integrated GPU has no memory of its own, so there the host's regions count.
            own = [nbytes for region, nbytes in regions.items() if region.startswith(("vram", "local"))]
            client = tuple(_DRM_CLIENT.findall(text))  # Several descriptors may stand for one client.
            clients[client] = sum(own or regions.values())
    return sum(clients.values()) if clients else None


RESIDENT, DRM = ResidentMeter(), DrmMeter()


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


class NvidiaMeter:
    """NVML's figures for one card. Under Windows' WDDM and in most containers it has none for the process."""

    counts_host_memory = False
    is_slow = True

    def __init__(self, bus_id: str) -> None:
        self.name = f"the NVIDIA card at {bus_id}"
        self._bus_id = bus_id

    def process_bytes(self) -> int | None:
        lists = self._ask(lambda nvml, handle: nvml.nvmlDeviceGetComputeRunningProcesses(handle))
        used = [each.usedGpuMemory for processes in lists for each in processes if each.pid == os.getpid()]
        return int(sum(used)) if used and None not in used else None

    def card_bytes(self) -> int | None:
        """With MIG, the card is the process's instance. Of several, nothing says which that is."""
        used = self._ask(lambda nvml, handle: nvml.nvmlDeviceGetMemoryInfo(handle).used)
        return int(used[0]) if len(used) == 1 else None

    def obstacle(self) -> str | None:
        if _nvml() is None:
            return "NVML did not start. It needs NVIDIA's driver and the nvidia-ml-py package"
        if self.process_bytes() is None and self.card_bytes() is None:
            return "NVML gives no figure for this process or its card, as for some MIG instances"
        return None

    def _ask(self, question: Callable[[Any, Any], Any]) -> list[Any]:
        """The card's answer, or else those of its MIG instances: a split card's own needs privileges."""
        nvml, answers = _nvml(), []
        if nvml is None:
            return []
        with suppress(Exception):
            card = nvml.nvmlDeviceGetHandleByPciBusId(self._bus_id)
            with suppress(Exception):
                return [question(nvml, card)]
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with suppress(Exception):  # The slot is empty, or hidden from this container.
                    answers.append(question(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)))
        return answers


@functools.cache
def nvidia_meter(domain: int, bus: int, slot: int) -> NvidiaMeter:
    """One meter per card, as CUDA and OpenCL on the same card share NVML's figure."""
    return NvidiaMeter(f"{domain:08x}:{bus:02x}:{slot:02x}.0")


def _all_nvidia_meters() -> list[NvidiaMeter]:
    nvml, found = _nvml(), []
    with suppress(Exception):
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            card = nvml.nvmlDeviceGetPciInfo(nvml.nvmlDeviceGetHandleByIndex(index))
            found.append(nvidia_meter(card.domain, card.bus, card.device))
    return found


def all_nvidia_bytes() -> tuple[int, int]:
    """NVML's figure for this process, and for the whole cards where it has none.

    Both are over every card, also those that the program uses without telling devmem.
    """
    figures = [meter.process_bytes() for meter in _all_nvidia_meters()]
    if any(figure is not None for figure in figures):
        return sum(figure or 0 for figure in figures), 0
    return 0, sum(meter.card_bytes() or 0 for meter in _all_nvidia_meters())


def _loaded_files() -> str:
    """A text that has the path of each library in this process, in lower case."""
    if sys.platform == "win32":
        import psutil

        return "\n".join(each.path for each in psutil.Process().memory_maps()).lower()
    with open("/proc/self/maps", encoding="latin-1") as file:
        return file.read().lower()


def guess_meters() -> list[Meter]:
    """For a program whose devices devmem has not seen: the meters of the drivers that it has loaded."""
    try:
        loaded = _loaded_files()
    except OSError:
        return []
    # OpenCL's loader loads every driver that is installed, so a GPU's wins over the CPU's.
    if any(driver in loaded for driver in _NVIDIA_DRIVERS) and (cards := _all_nvidia_meters()):
        return [card for card in cards if card.process_bytes() is not None] or [*cards]
    if DRM.process_bytes():
        return [DRM]
    return [RESIDENT] if any(driver in loaded for driver in _CPU_DRIVERS) else []

"""A stand-in for the CUDA runtime, on which the real CuPy and PyTorch run without a GPU.

Call `load()` before importing either, or put the `site` folder on PYTHONPATH. There are two devices.
Copies and memsets move real bytes; kernels are compiled and counted but compute nothing. Work runs at
once unless its stream is held: see `hold()`. The math libraries are missing, and NVML is there after
`show_to_nvml()`.

Where CUDA has a rule, the stand-in enforces it, and where CUDA has a choice, it takes the awkward one:

- Streams can be captured into graphs, under NVIDIA's rules for each capture mode.
- Using the handle of a destroyed stream aborts the process.
- A runtime call makes a context on the thread's current device: see `contexts()`.
- An allocation above 1 MiB takes whole 2 MiB pages of the free figure, and of a capacity that a test sets.
- An asynchronous copy from pageable memory first waits for its stream.

Once it is loaded, `ctypes.CDLL("libcuda.so.1")` gives its part of the driver API.

Every function here but `loaded()` loads the stand-in if that has not happened yet.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import threading
from typing import NamedTuple

from .building import BUILD, build
from .redirecting import redirect_cupy

__all__ = [
    "contexts",
    "counters",
    "downloaded_bytes",
    "events_made",
    "fail_after",
    "fault_pending",
    "hold",
    "load",
    "load_unless_gpu",
    "loaded",
    "nvml_listings",
    "release",
    "set_capacity",
    "set_sticky",
    "show_to_nvml",
]

_DEVICE_COUNT = 2
_CUDA_ERROR_UNKNOWN = 999

_HAS_GPU = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""

_loading = threading.Lock()
_library: ctypes.CDLL | None = None


class Counters(NamedTuple):
    """What the stand-in has seen in this process."""

    used: tuple[int, ...]  # Bytes allocated now, by device.
    allocations: int  # Of device memory, so far.
    frees: int  # Of device memory, so far.
    bad_frees: int  # Of an unknown address, or of memory that another device or a graph went on to use.
    launches: int  # So far.
    pinned_bytes: int  # Allocated or registered now.
    streams: int  # Alive now.
    events: int  # Alive now.
    syncs: int  # Calls so far that synchronise a stream, an event or a device.


def load() -> None:
    """Build the stand-in if its sources changed, and send CuPy's and PyTorch's CUDA calls to it.

    Does nothing the second time. Raises RuntimeError if CuPy has already bound the real runtime.
    """
    global _library
    if loaded():
        return
    with _loading:
        if loaded():
            return
        if "cupy" in sys.modules:
            raise RuntimeError("the CUDA stand-in must be loaded before cupy is imported")
        # In the global scope it comes before any real runtime that a library links dynamically.
        library = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
        redirect_cupy(library)
        os.environ.setdefault("CUPY_CACHE_DIR", str(BUILD / "kernels"))
        _library = library


def load_unless_gpu() -> None:
    """Call `load()` if the NVIDIA driver lists no device. The driver is asked in another process."""
    if subprocess.run([sys.executable, "-c", _HAS_GPU], capture_output=True, check=False).returncode:
        load()


def loaded() -> bool:
    """Whether this process uses the stand-in."""
    return _library is not None


def counters() -> Counters:
    """The counters, all read at one moment."""
    values = (ctypes.c_size_t * (_DEVICE_COUNT + len(Counters._fields) - 1))()
    _call("counters", values)
    return Counters(tuple(values[:_DEVICE_COUNT]), *values[_DEVICE_COUNT:])


def contexts() -> list[int]:
    """The devices that have a context, in order. Counting, describing or asking for devices makes none."""
    made = (ctypes.c_bool * _DEVICE_COUNT)()
    _call("contexts", made)
    return [device for device in range(_DEVICE_COUNT) if made[device]]


def set_capacity(nbytes: int) -> None:
    """Set the size of each device, which starts at 8 GiB. Existing allocations stay."""
    _call("set_capacity", ctypes.c_size_t(nbytes))


def hold(stream_ptr: int) -> None:
    """Make a stream queue its work, and run it only as far as something has to wait for it.

    The hold lasts until `release()`, or until the stream or its device is synchronised. Other waits, such
    as for an event or in `cudaFree`, run work but leave the stream held. The handles 0, 1 and 2 name the
    default streams of the current device and thread.
    """
    _call("hold", ctypes.c_void_p(stream_ptr))


def release(stream_ptr: int) -> None:
    """Run what a stream has queued and end its hold. Does not count as a sync."""
    _call("release", ctypes.c_void_p(stream_ptr))


def set_sticky(code: int) -> None:
    """Make every call that touches a device fail with this CUDA error, until it is set to 0."""
    _call("set_sticky", ctypes.c_int(code))


def fail_after(n: int, code: int = _CUDA_ERROR_UNKNOWN) -> None:
    """Make the nth fallible call from now fail once, having done nothing. An `n` of 0 disarms.

    Allocations, frees, copies, memsets, synchronisation and the stream and event calls are fallible.
    Destroying a stream or event, launching a kernel, and choosing or describing a device are not.
    """
    _call("fail_after", ctypes.c_size_t(n), ctypes.c_int(code))


def fault_pending() -> bool:
    """Whether the failure that `fail_after()` asked for is still to come."""
    pending = ctypes.c_bool()
    _call("fault_pending", ctypes.byref(pending))
    return pending.value


def downloaded_bytes() -> int:
    """The bytes that have been copied from a device to the host so far."""
    return _count("downloaded")


def events_made() -> int:
    """The events that have been created so far."""
    return _count("events_made")


def show_to_nvml(
    *,
    others_bytes: int = 0,
    seconds: float = 0.0,
    in_container: bool = False,
    mig_instances: int = 0,
    wddm: bool = False,
) -> None:
    """Make `pynvml` answer for the stand-in's devices. Call it before anything asks NVML, and again at will.

    Other programs hold `others_bytes` of each card, and listing the processes takes `seconds`. In a container
    NVML does not know this process by its id. With `mig_instances`, it runs on the last of that many.
    Under `wddm`, Windows' display driver, NVML lists the process but has no figure for it.
    """
    import pynvml

    setting = others_bytes, int(seconds * 1e6), in_container, mig_instances, wddm
    _call("set_nvml", (ctypes.c_size_t * len(setting))(*setting))
    pynvml.nvmlLib = _library


def nvml_listings() -> int:
    """How often NVML has been asked for a card's processes."""
    return _count("nvml_listings")


def _count(name: str) -> int:
    count = ctypes.c_size_t()
    _call(name, ctypes.byref(count))
    return count.value


def _call(name: str, *arguments: object) -> None:
    load()
    status = getattr(_library, f"standin_{name}")(*arguments)
    if status != 0:
        raise RuntimeError(f"standin.{name}() failed with CUDA error {status}")

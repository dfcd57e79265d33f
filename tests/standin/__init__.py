"""A stand-in for the CUDA runtime, on which the real CuPy runs without a GPU.

Call `load()` before importing CuPy, or put the `site` folder on PYTHONPATH. There are two devices.
Copies and memsets move real bytes; kernels are compiled and counted but compute nothing. Work runs at
once unless its stream is held: see `hold()`. Graphs, stream-ordered allocation and the math libraries
are missing.

Every function here but `loaded()` loads the stand-in if that has not happened yet.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

__all__ = [
    "counters",
    "fail_after",
    "fault_pending",
    "hold",
    "load",
    "load_unless_gpu",
    "loaded",
    "release",
    "set_capacity",
    "set_sticky",
]

_SOURCES = Path(__file__).resolve().parent
_BUILD = _SOURCES.parents[1] / "build" / "standin"
_DEVICE_COUNT = 2
_CUDA_ERROR_UNKNOWN = 999

# -Bsymbolic keeps calls between the sources from binding to a real CUDA library in the process.
_FLAGS = ("-O2", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic")
_HEADERS = {
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
    "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/include",
}

_HAS_GPU = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""

_loading = threading.Lock()
_library: ctypes.CDLL | None = None
_replaced_capsules: list[object] = []  # Their replacements point into them for their names.


class Counters(NamedTuple):
    """What the stand-in has seen in this process."""

    used: tuple[int, ...]  # Bytes allocated now, by device.
    allocations: int  # Of device memory, so far.
    frees: int  # Of device memory, so far.
    bad_frees: int  # Of an unknown address, or of memory that another device had yet to copy.
    launches: int  # So far.
    pinned_bytes: int  # Allocated or registered now.
    streams: int  # Alive now.
    events: int  # Alive now.
    syncs: int  # Calls so far that synchronise a stream, an event or a device.


def load() -> None:
    """Build the stand-in if its sources changed, and send CuPy's CUDA calls to it.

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
        library = ctypes.CDLL(str(_build()))
        _redirect_bindings(library)
        os.environ.setdefault("CUPY_CACHE_DIR", str(_BUILD / "kernels"))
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


def _call(name: str, *arguments: object) -> None:
    load()
    status = getattr(_library, f"standin_{name}")(*arguments)
    if status != 0:
        raise RuntimeError(f"standin.{name}() failed with CUDA error {status}")


def _build() -> Path:
    sources = sorted(_SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sources:
        digest.update(source.read_bytes())
    target = _BUILD / f"standin-{digest.hexdigest()[:16]}.so"
    if target.exists():
        return target

    includes = [f"-I{metadata.distribution(name).locate_file(folder)}" for name, folder in _HEADERS.items()]
    units = [source for source in sources if source.suffix == ".c"]
    _BUILD.mkdir(parents=True, exist_ok=True)
    # Several processes may build at once, and none may load a half-written file.
    with tempfile.TemporaryDirectory(dir=_BUILD) as scratch:
        output = Path(scratch, target.name)
        subprocess.run(["cc", *_FLAGS, *includes, *units, "-o", output], check=True)
        output.replace(target)
    return target


def _redirect_bindings(library: ctypes.CDLL) -> None:
    """Swap the C functions that cuda.bindings exports, which CuPy reads once, when it is imported."""
    from cuda.bindings import cydriver, cyruntime

    pointer = ctypes.c_void_p
    get_name = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, pointer)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    for exports in (cyruntime.__pyx_capi__, cydriver.__pyx_capi__):
        for name, capsule in list(exports.items()):
            # NVIDIA's headers rename some functions to their second version.
            function = getattr(library, name, None) or getattr(library, f"{name}_v2", None)
            if function is not None:
                _replaced_capsules.append(capsule)
                exports[name] = new_capsule(ctypes.cast(function, pointer), get_name(capsule), None)

"""Loads each back end when it is first needed, and says why if it cannot."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any, Protocol, cast

from .errors import NoDeviceError
from .ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from numpy.typing import NDArray

    from .backend import Device, DeviceArray, DeviceInfo, DeviceState, LibraryPool

LIBRARIES = {"cuda": "cupy", "opencl": "pyopencl"}  # In the order that the default device is looked for.
REMEDIES = {
    "cuda": "Install the NVIDIA driver and devmem's cuda12 or cuda13 extra (`pip install cupy-cuda12x`).",
    "opencl": (
        "Install a GPU driver and devmem's opencl extra (`pip install pyopencl mako`), "
        "or its pocl extra for a CPU device (`pip install 'pyopencl[pocl]' mako`)."
    ),
}

# Called when the program makes a context of its own, from inside the library's call.
on_new_context: list[Callable[[], None]] = []


class Backend(Protocol):
    """What each back end's `backend` module offers."""

    def devices(self) -> list[DeviceInfo]:
        """Every device. Raises if the driver is missing or broken."""

    def default_key(self) -> Hashable:
        """The key of the device that the back end's bare name stands for. None leaves that to `choose`."""

    def choose(self, index: int | None) -> tuple[int, Any]:
        """A device's number, and a queue there if devmem should adopt the program's own context."""

    def has_programs_context(self) -> bool:
        """Whether the program has a context of its own."""

    def moved_to(self, device: Any) -> Any:
        """A queue of the program's, if it has none left in this context and uses one other on the device."""

    def key_of(self, native: Any) -> Hashable | None:
        """The key of a native device, context or queue; None if it is not this library's."""

    def is_queue(self, native: Any) -> bool: ...

    def open(self, key: Any, native: Any) -> Device:
        """Open the device with this key, which is its index unless `native` is to be adopted."""

    def aliases(self, device: Any) -> list[Hashable]:
        """The keys of an open device's own native objects."""

    def device_array(self, value: Any) -> DeviceArray | NDArray[Any]:
        """Where one of the library's arrays lies. Its content, if its queue cannot copy it as it lies."""

    def library_pools(self) -> list[LibraryPool]:
        """What the library's own pools hold."""

    def device_state(self, device_id: str) -> DeviceState:
        """Asking makes no context."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether it is how the library, or one that works with it, says that a request did not fit."""

    def open_accounts(self) -> None:
        """Put the devices on the books on which the program has a context."""

    def clear_plan_caches(self) -> None: ...

    def trim_caches(self) -> int:
        """Empty the library's own caches on every device, and return the device bytes given back."""


@functools.cache
def _import_backend(name: str) -> object:
    return importlib.import_module(f"devmem._backends.{name}.backend")


def load(name: str) -> Backend:
    """Import a back end, or raise `NoDeviceError` with the reason and the remedy."""
    ledger.check_fork()
    try:
        backend = _import_backend(name)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == LIBRARIES[name]
        reason = "is not installed" if missing else f"fails to import ({_one_line(error)})"
        raise NoDeviceError(f"{name}: {LIBRARIES[name]} {reason}. {REMEDIES[name]}") from error
    return cast("Backend", backend)


def list_devices(name: str) -> list[DeviceInfo]:
    """A back end's devices: at least one, or `NoDeviceError` with the reason and the remedy."""
    backend = load(name)
    ledger.driver_loaded = True
    try:
        found = backend.devices()
    except NoDeviceError:
        raise
    except Exception as error:
        raise NoDeviceError(f"{name}: no working driver ({_one_line(error)}). {REMEDIES[name]}") from error
    if not found:
        raise NoDeviceError(f"{name}: the driver lists no device. {REMEDIES[name]}")
    return found


def check_device(name: str, index: int | None) -> None:
    """Raise `NoDeviceError` unless the back end has this device, or, given None, any."""
    known = list_devices(name)
    if index is not None and index >= len(known):
        raise NoDeviceError(f"there is no {name}:{index}. There are: {'; '.join(map(str, known))}.")


def imported() -> list[str]:
    """The back ends whose library the program has imported."""
    return [name for name, library in LIBRARIES.items() if sys.modules.get(library) is not None]


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]

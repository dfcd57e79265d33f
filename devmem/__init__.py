"""Device memory that is returned at a known line, over CuPy and PyOpenCL."""

import atexit as _atexit
import importlib as _importlib
import os as _os
import sys as _sys

# Each name loads on first use. A program that only allocates then starts quickly, and `devmem run` can be in
# place before a script has imported NumPy.
_HOMES = {
    "._alloc": ("alloc",),
    "._api": ("context", "devices", "pinned", "to_device", "trim", "zeros"),
    "._core.backend": ("DeviceInfo",),
    "._core.buffer": ("Buffer",),
    "._core.context": ("Context",),
    "._core.errors": (
        "CorruptionError",
        "DevmemError",
        "ForkError",
        "InvalidSizeError",
        "LeakError",
        "LeakWarning",
        "NoDeviceError",
        "OutOfMemoryError",
        "ReleasedError",
        "WorkerError",
    ),
    "._core.flights": ("Transfer",),
    "._core.host_buffer": ("HostBuffer",),
    "._core.pool": ("Pool",),
    "._diagnostics.checks": ("no_leaks", "watch"),
    "._diagnostics.modes": ("debug", "sanitize"),
    "._diagnostics.peak": ("peak",),
    "._diagnostics.report": ("report",),
    "._diagnostics.snapshot": ("Site", "Snapshot", "snapshot"),
    "._diagnostics.why": ("why",),
    "._ownership.annotations": ("Borrowed", "Owned"),
    "._ownership.record": ("Record", "close"),
    "._ownership.scope": ("Scope", "scope", "scoped", "use"),
    "._teardown": ("release_all",),
    "._tracking.switch": ("install",),
    "._workloads.batches": ("batches",),
    "._workloads.share": ("share",),
    "._workloads.workers": ("Workers", "isolated"),
}

TYPE_CHECKING = False  # Importing it from `typing` would load that module.
if TYPE_CHECKING:
    from ._alloc import alloc
    from ._api import context, devices, pinned, to_device, trim, zeros
    from ._core.backend import DeviceInfo
    from ._core.buffer import Buffer
    from ._core.context import Context
    from ._core.errors import (
        CorruptionError,
        DevmemError,
        ForkError,
        InvalidSizeError,
        LeakError,
        LeakWarning,
        NoDeviceError,
        OutOfMemoryError,
        ReleasedError,
        WorkerError,
    )
    from ._core.flights import Transfer
    from ._core.host_buffer import HostBuffer
    from ._core.pool import Pool
    from ._diagnostics.checks import no_leaks, watch
    from ._diagnostics.modes import debug, sanitize
    from ._diagnostics.peak import peak
    from ._diagnostics.report import report
    from ._diagnostics.snapshot import Site, Snapshot, snapshot
    from ._diagnostics.why import why
    from ._ownership.annotations import Borrowed, Owned
    from ._ownership.record import Record, close
    from ._ownership.scope import Scope, scope, scoped, use
    from ._teardown import release_all
    from ._tracking.switch import install
    from ._workloads.batches import batches
    from ._workloads.share import share
    from ._workloads.workers import Workers, isolated
else:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(_importlib.import_module(module, __name__), name)
                return value
        if name == "load_ipython_extension":  # For `%load_ext devmem`.
            return _importlib.import_module("._ipython", __name__).register
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    @_atexit.register
    def _load_for_destructors() -> None:
        """A ``__del__`` may call these while the interpreter shuts down, when nothing can be imported."""
        # Loading them would make Python forget a Ctrl-C, and exit with 1 and not by the signal.
        was_interrupted = isinstance(getattr(_sys, "last_value", None), KeyboardInterrupt)
        if not was_interrupted and any(name in globals() for name in __all__):
            for name in ("close", "release_all", "report", "snapshot", "trim"):
                __getattr__(name)

    # These two settings must see what the program allocates before its first call of devmem's.
    # `devmem run` starts tracking by itself, once the program has loaded a GPU library.
    if {"DEVMEM_DEBUG", "DEVMEM_SANITIZE"} & _os.environ.keys() and "DEVMEM_RUN_FOLDER" not in _os.environ:
        _importlib.import_module("._diagnostics.modes", __name__).follow_settings()


del TYPE_CHECKING

__all__ = [
    "Borrowed",
    "Buffer",
    "Context",
    "CorruptionError",
    "DeviceInfo",
    "DevmemError",
    "ForkError",
    "HostBuffer",
    "InvalidSizeError",
    "LeakError",
    "LeakWarning",
    "NoDeviceError",
    "OutOfMemoryError",
    "Owned",
    "Pool",
    "Record",
    "ReleasedError",
    "Scope",
    "Site",
    "Snapshot",
    "Transfer",
    "WorkerError",
    "Workers",
    "alloc",
    "batches",
    "close",
    "context",
    "debug",
    "devices",
    "install",
    "isolated",
    "no_leaks",
    "peak",
    "pinned",
    "release_all",
    "report",
    "sanitize",
    "scope",
    "scoped",
    "share",
    "snapshot",
    "to_device",
    "trim",
    "use",
    "watch",
    "why",
    "zeros",
]

"""Device memory that is returned at a known line, over CuPy and PyOpenCL."""

from ._api import alloc, to_device, zeros
from ._core.backend import DeviceInfo
from ._core.buffer import Buffer
from ._core.context import Context
from ._core.errors import (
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
from ._core.leaks import debug
from ._core.pool import Pool
from ._core.record import Borrowed, Record, close
from ._core.scope import Scope, scope, scoped
from ._diagnostics.guards import no_leaks, watch
from ._diagnostics.holders import why
from ._diagnostics.report import report
from ._diagnostics.snapshot import Site, Snapshot, snapshot
from ._install import install
from ._registry import context, devices, release_all, trim
from ._workloads.batches import batches
from ._workloads.share import share
from ._workloads.workers import Workers, isolated

__all__ = [
    "Borrowed",
    "Buffer",
    "Context",
    "DeviceInfo",
    "DevmemError",
    "ForkError",
    "InvalidSizeError",
    "LeakError",
    "LeakWarning",
    "NoDeviceError",
    "OutOfMemoryError",
    "Pool",
    "Record",
    "ReleasedError",
    "Scope",
    "Site",
    "Snapshot",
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
    "release_all",
    "report",
    "scope",
    "scoped",
    "share",
    "snapshot",
    "to_device",
    "trim",
    "watch",
    "why",
    "zeros",
]

"""The functions that act on the current pool or on every device."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ._backends import pytorch
from ._core import loader
from ._core.buffers.buffer import make_copy, make_zeros
from ._core.contexts.pool import registry
from ._core.errors import NoDeviceError
from ._core.ledger import ledger
from ._core.pools.trimming import trim_pools

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from ._core.backend import DeviceInfo
    from ._core.buffers.buffer import Buffer, T
    from ._core.buffers.host_buffer import HostBuffer
    from ._core.contexts.context import Context
    from ._core.sizes import Shape


@overload
def zeros(
    shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def zeros(shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...) -> Buffer[Any]: ...
def zeros(shape: Shape, dtype: DTypeLike, *, queue: Any = None, label: str | None = None) -> Buffer[Any]:
    """A zero-filled buffer. It is owned, and it raises, as with `alloc`."""
    return make_zeros(registry.routes.pool_for(queue), shape, dtype, queue, label)


@overload
def to_device(
    host: NDArray[T], dtype: None = ..., *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def to_device(
    host: object, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
) -> Buffer[T]: ...
@overload
def to_device(
    host: object, dtype: DTypeLike | None = ..., *, queue: Any = ..., label: str | None = ...
) -> Buffer[Any]: ...
def to_device(
    host: object, dtype: DTypeLike | None = None, *, queue: Any = None, label: str | None = None
) -> Buffer[Any]:
    """A copy of any array-like, in C order and native byte order, converted to `dtype` if one is given.

    It also takes a CuPy or PyOpenCL array or a DLPack producer, which it copies on the device where it can.
    It is owned, and it raises, as with `alloc`.
    """
    return make_copy(registry.routes.pool_for(queue), host, dtype, queue, label)


@overload
def pinned(shape: Shape, *, label: str | None = ...) -> HostBuffer[np.uint8]: ...
@overload
def pinned(shape: Shape, dtype: type[T] | np.dtype[T], *, label: str | None = ...) -> HostBuffer[T]: ...
@overload
def pinned(shape: Shape, dtype: DTypeLike, *, label: str | None = ...) -> HostBuffer[Any]: ...
def pinned(shape: Shape, dtype: DTypeLike = np.uint8, *, label: str | None = None) -> HostBuffer[Any]:
    """Uninitialised page-locked host memory for the current context, for `set_async` and `get_async`.

    Each context has one pool of it, which no `Pool` owns or limits. Only `trim()` and `release_all()` shrink
    that, as freeing pinned memory on CUDA waits for the device. It is owned, and it raises, as with `alloc`.
    """
    return registry.context().pinned(shape, dtype, label=label)


def context(device: Any = None) -> Context:
    """The `Context` for a device, made on first use and owned by devmem until `release_all()`.

    `device` is ``"cuda"``, ``"cuda:1"``, ``"opencl"``, ``"opencl:1"``, a ``cupy.cuda.Device``, or your own
    ``cl.Context`` or ``cl.CommandQueue``, which is adopted. With none it is the current context, else
    ``DEVMEM_DEVICE``, else the program's own OpenCL context unless it has imported CuPy, else CUDA if it has
    a device, else OpenCL. Raises `NoDeviceError` if none matches.
    """
    found = registry.context(device)
    found._was_asked_for = True
    return found


def devices() -> list[DeviceInfo]:
    """The devices of every back end that works, CUDA first. It opens no context."""
    found = []
    for name in loader.LIBRARIES:
        with suppress(NoDeviceError):
            found += loader.list_devices(name)
    return found


def trim() -> int:
    """Empty every pool's cache and CuPy's and PyTorch's own, and return the device bytes given back.

    Open buffers are left alone. CuPy's FFT plans, which it caches by thread, go for the calling thread.
    It also empties devmem's and CuPy's pinned pools. It waits for the work on what it gives back, on OpenCL
    for at most a second.
    """
    ledger.check_fork()
    # First, because FFT plans may hold memory from one of our pools.
    from_libraries = sum(loader.load(name).trim_caches() for name in loader.imported())
    from_libraries += pytorch.empty_cache()
    return from_libraries + trim_pools(ledger.pools())

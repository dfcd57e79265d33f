"""The three ways to allocate, as methods of pools and contexts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ..._native.buffer import new_buffer
from ..buffers.buffer import Buffer, make_copy, make_zeros

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from ..buffers.buffer import T
    from ..pools.policy import DevicePool
    from ..sizes import Shape


class Allocating(ABC):
    @abstractmethod
    def _open_pool(self) -> DevicePool:
        """Where this allocates. If it is closed, that pool refuses."""

    @overload
    def alloc(self, shape: Shape, *, queue: Any = ..., label: str | None = ...) -> Buffer[np.uint8]: ...
    @overload
    def alloc(
        self, shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def alloc(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def alloc(
        self, shape: Shape, dtype: DTypeLike = np.uint8, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.alloc`, from here. A `queue` of another native context raises `ValueError`."""
        return new_buffer(Buffer, self._open_pool(), shape, dtype, queue, label)

    @overload
    def zeros(
        self, shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def zeros(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def zeros(
        self, shape: Shape, dtype: DTypeLike, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.zeros`, from here. A `queue` of another native context raises `ValueError`."""
        return make_zeros(self._open_pool(), shape, dtype, queue, label)

    @overload
    def to_device(
        self, host: NDArray[T], dtype: None = ..., *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def to_device(
        self, host: object, dtype: type[T] | np.dtype[T], *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[T]: ...
    @overload
    def to_device(
        self, host: object, dtype: DTypeLike | None = ..., *, queue: Any = ..., label: str | None = ...
    ) -> Buffer[Any]: ...
    def to_device(
        self, host: object, dtype: DTypeLike | None = None, *, queue: Any = None, label: str | None = None
    ) -> Buffer[Any]:
        """As `devmem.to_device`, from here. A `queue` of another native context raises `ValueError`."""
        return make_copy(self._open_pool(), host, dtype, queue, label)

"""The typed object that users hold for page-locked host memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import numpy as np

from ..._native.buffer import BufferBase

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from ..pools.pinned import PinnedPool

T_co = TypeVar("T_co", bound=np.generic, covariant=True)


class HostBuffer(BufferBase, Generic[T_co]):
    """Page-locked host memory, which a device can read and write while the host goes on. See `pinned`.

    It is owned, finalized and reported as a `Buffer` is.
    """

    __slots__ = ()

    _pool: PinnedPool

    def __init__(self) -> None:
        raise TypeError("a HostBuffer is made by devmem.pinned().")

    @property
    def dtype(self) -> np.dtype[T_co]:
        """The type of the elements, in native byte order."""
        dtype: np.dtype[T_co] = self._dtype
        return dtype

    @property
    def array(self) -> NDArray[T_co]:
        """A NumPy array over the memory. It and its views keep the memory, also after close."""
        block = self._handle().get()
        return np.ndarray(self.shape, self.dtype, None if block is None else self._pool.source.lend(block))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a HostBuffer cannot be pickled or copied. Use its .array.")

    def __repr__(self) -> str:
        allocation = self._allocation
        label = f" {allocation.label!r}" if allocation.label else ""
        state = "closed HostBuffer" if self.closed else "HostBuffer"
        return f"<{state}{label} {self.dtype} {self.shape} from {allocation.site}>"


def host_array(
    host: object, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], *, written: bool, direct: bool
) -> NDArray[Any]:
    """Check the argument called `name` as the host's end of a copy.

    `written` says that the copy goes into it, and `direct` that the device reads or writes it in place.
    """
    array = host.array if isinstance(host, HostBuffer) else host
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array or a HostBuffer, not {type(host).__name__}.")
    is_read_only = written and not array.flags.writeable
    if array.shape != shape or array.dtype != dtype or is_read_only:
        raise ValueError(
            f"{name} must be a {'writable ' if written else ''}{dtype} array of shape {shape}, not a "
            f"{'read-only ' if is_read_only else ''}{array.dtype} array of shape {array.shape}."
        )
    if direct and not array.flags.c_contiguous:
        raise ValueError(
            f"{name} must be contiguous in C order, as the device works on it in place. "
            "Use devmem.pinned() or np.ascontiguousarray()."
        )
    return array

"""Reads what a function returned for one batch: a buffer, or an array of any library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.backend import DeviceArray
from ..._core.buffers import device_arrays, transfers
from ..._core.buffers.buffer import Buffer
from ..._core.buffers.casting import as_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._core.backend import Device


class Result:
    """`batch` names the batch, for an error."""

    def __init__(self, value: object, batch: str) -> None:
        self._owner = value  # It may be all that keeps the memory.
        self._array: Buffer[Any] | DeviceArray | NDArray[Any]
        if isinstance(value, (Buffer, np.ndarray)):
            self._array = value
        elif device_arrays.is_foreign(value):
            self._array = device_arrays.read(value)
        else:
            what = "None" if value is None else f"a {type(value).__name__}"
            hint = " If it works in place, return the batch." * (value is None)
            raise TypeError(
                f"for {batch} the function returned {what}, not a buffer or a device array.{hint}"
            )
        self.shape: tuple[int, ...] = tuple(self._array.shape)
        self.dtype: np.dtype[Any] = self._array.dtype

    def follow(self, device: Device, queue: Any) -> None:
        """Download behind the work on `queue`. A CuPy array does not know the stream that wrote it."""
        if isinstance(self._array, DeviceArray) and self._array.region.address_space == device.address_space:
            self._array.region.queue.follow(device.queue(queue))

    def download(self, start: int, out: NDArray[Any]) -> None:
        """Fill the C-contiguous `out` with the rows from `start`."""
        array = self._array
        if isinstance(array, Buffer):
            array.get(out=out, start=start, stop=start + len(out))
        elif isinstance(array, np.ndarray):
            out[...] = array[start : start + len(out)]
        else:
            transfers.download(array.region, start * out[:1].nbytes, as_bytes(out))
            if array.region.allocation is not None:
                array.region.allocation.check_guards()

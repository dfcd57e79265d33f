"""Takes other libraries' arrays as the source of a copy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import loader
from ..ordering import queue_uses
from .async_copies import follow_transfers

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..backend import DeviceArray

# DLPack's device types.
_ON_HOST = (1, 3)  # Ordinary and pinned memory.
_ON_CUDA = (2, 13)  # Device and managed memory.


def is_foreign(value: object) -> bool:
    """Whether it is a PyOpenCL array, or a DLPack producer other than a NumPy array."""
    is_producer = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
    return is_producer or hasattr(value, "with_queue")


def read(value: Any) -> DeviceArray | NDArray[Any]:
    """A foreign array's place on its device, or its content where a copy on the device is not possible."""
    if hasattr(value, "with_queue"):
        found = loader.load("opencl").device_array(value)
    elif (kind := value.__dlpack_device__()[0]) in _ON_CUDA:
        found = loader.load("cuda").device_array(value)
    elif kind in _ON_HOST:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    else:
        raise TypeError(
            f"cannot read a {type(value).__name__} on DLPack device type {kind!r}. Copy it to the host."
        )
    if isinstance(found, np.ndarray) or (allocation := found.region.allocation) is None:
        return found
    if allocation.exposed or not found.region.queue.is_observed:
        # The memory is devmem's, so other queues may have work on it too.
        queue, queues = found.region.queue, queue_uses.queues_of(allocation)
        follow_transfers(allocation, queue)
        for other in () if queues is None else (queues.queue, *queues.others):
            queue.follow(other)
    return found

"""`devmem.alloc`. It is compiled because a Python call would cost as much as the allocation."""

import numpy as np

from ._native.buffer cimport new_buffer
from ._native.current cimport Routes

from ._core.buffers.buffer import Buffer
from ._core.contexts.pool import registry

cdef type buffer_class = Buffer
cdef Routes routes = registry.routes


def alloc(shape, dtype=np.uint8, *, queue=None, label=None):
    """An uninitialised buffer from the current pool; ``alloc(n)`` is n bytes.

    You own it, or the enclosing scope does. `queue` is the OpenCL queue or CUDA stream to use it on; one
    from another native context is adopted. `label` names it in reports. Raises `InvalidSizeError`,
    `OutOfMemoryError`, `NoDeviceError`, and `TypeError` for a float size or an object dtype.
    """
    return new_buffer(buffer_class, routes.pool_for(queue), shape, dtype, queue, label)

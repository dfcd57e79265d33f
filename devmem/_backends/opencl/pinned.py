"""Pinned memory as OpenCL offers it: a buffer that the driver puts in host memory, kept mapped."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from .observer.native import as_devmem


class MappedSegment:
    """`queue` must be one of devmem's own, or mapping would wait for the program's work."""

    def __init__(self, queue: cl.CommandQueue, nbytes: int) -> None:
        self.whole = as_devmem(
            cl.Buffer, queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes
        )
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        host: Any = cl.enqueue_map_buffer(queue, self.whole, access, 0, (nbytes,), np.dtype(np.uint8))[0]
        self.address: int = host.ctypes.data
        self._mapping = host.base

    def free(self) -> None:
        if self._mapping is not None:
            self._mapping.release().wait()
            self._mapping = None
        self.whole.release()

"""Pinned memory from the CUDA runtime. CuPy's own pinned pool would round each size up to a power of two."""

from __future__ import annotations

import cupy
from cupy.cuda import runtime

from . import graphs
from .driver import BesideCaptures, on_device


class PinnedSegment:
    def __init__(self, index: int, nbytes: int) -> None:
        self._index = index
        with on_device(index):
            self._memory = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        self.address = self._memory.ptr

    def free(self) -> None:
        if graphs.in_progress(self._index):
            raise graphs.refusal("free pinned memory")
        # Freed here and not by its destructor, which could only print an error.
        with on_device(self._index), BesideCaptures():
            self._memory.ptr = 0
            try:
                runtime.freeHost(self.address)
            except runtime.CUDARuntimeError:
                self._memory.ptr = self.address
                raise

"""Notices that CuPy has run out of memory, in time to make room for it."""

import sys

from cupy.cuda import runtime

from ..._core.errors import OutOfMemoryError

cdef enum:
    OUT_OF_MEMORY = 2
    OLDEST_GENERATION = 2


cdef class WhenCupyRunsOut:
    """A `gc.callbacks` entry that calls `relieve()` when a `MemoryPool` has run out.

    When the driver refuses that pool, it runs a full collection and then asks once more. The driver's error
    is the exception being handled during that collection.
    It is compiled because Python code in a collector's callback can swallow a KeyboardInterrupt.
    """

    cdef object _relieve

    def __init__(self, relieve):
        self._relieve = relieve

    def __call__(self, phase, info):
        if phase == "stop" and info["generation"] == OLDEST_GENERATION:
            error = sys.exception()
            if isinstance(error, runtime.CUDARuntimeError) and error.status == OUT_OF_MEMORY:
                self._relieve()


def is_cupys_shortage(error):
    """devmem's own pools have done all that they can before they raise, so their error does not count."""
    is_full = isinstance(error, MemoryError) or getattr(error, "status", None) == OUT_OF_MEMORY
    return is_full and not isinstance(error, OutOfMemoryError)


cdef class Retrying:
    """An allocator that asks `inner` once more if that runs out, and `relieve()` then frees any bytes."""

    cdef readonly object inner
    cdef object _relieve

    def __init__(self, inner, relieve):
        self.inner, self._relieve = inner, relieve

    def __call__(self, size):
        try:
            return self.inner(size)
        except Exception as error:
            if not is_cupys_shortage(error) or not self._relieve():
                raise
        return self.inner(size)

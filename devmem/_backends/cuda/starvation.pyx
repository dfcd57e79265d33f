"""Notices that CuPy's pool has run out, without standing in front of its allocator.

When the driver refuses CuPy's pool, the pool runs a full collection and then asks once more. The driver's
error is the exception being handled during that collection, which is what a `gc.callbacks` entry can see.
"""

import sys

from cupy.cuda import runtime

cdef enum:
    OUT_OF_MEMORY = 2
    OLDEST_GENERATION = 2


cdef class WhenStarved:
    """Calls `relieve()` at that moment.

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

"""What runs each time that CuPy's current stream changes, or that an allocation is made on it.

The replacements for CuPy's methods are compiled so that they cost next to nothing while no memory is lent,
and so that Ctrl-C cannot come between one of them and CuPy's own, which would leave the stream current.
"""

import sys

from cupy.cuda import get_current_stream, runtime

from ..._native.counters cimport ProcessTotals

from ..._core.ledger import ledger
from . import graphs

cdef enum:
    LEGACY = 1

cdef ProcessTotals process = ledger
cdef dict modules = sys.modules, captures = graphs.captures
cdef object current_stream = get_current_stream, is_capturing = runtime.streamIsCapturing


def making_current(real, on_switch):
    """For `__enter__` and `use`. `on_switch(leaving, entering)` takes two of CuPy's streams."""

    def make_current(stream):
        if process.lent_count and (leaving := current_stream(stream.device_id)) is not stream:
            on_switch(leaving, stream)
        return real(stream)

    return make_current


def restoring(real, on_switch):
    """For `__exit__`."""

    def restore(stream, *exception):
        real(stream, *exception)
        if process.lent_count and (entering := current_stream(stream.device_id)) is not stream:
            on_switch(stream, entering)

    return restore


cdef bint _may_capture(stream) except -1:
    address = stream.ptr
    if <size_t>address <= LEGACY:  # The default stream cannot capture.
        return False
    try:
        return is_capturing(address)
    except RuntimeError:
        return True


def may_be_capturing(index, stream, bint is_current):
    """A quick first look, for a request on `stream`. After a yes, `graphs.py` has the last word."""
    if captures or "torch" in modules or _may_capture(stream):
        return True
    current = stream if is_current else current_stream(index)
    return current is not stream and _may_capture(current)

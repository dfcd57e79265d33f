"""Writes that no bounds check stops: a kernel on OpenCL, and a fill at a raw address on CUDA."""

import numpy as np
import pytest

import devmem

SOURCE = """
kernel void poke(global uchar *x, long offset, uchar value) { x[offset + (long)get_global_id(0)] = value; }
"""


def writer(handle, queue=None):
    """A function `write(offset, nbytes, value)` that keeps neither the handle nor its memory."""
    if hasattr(handle, "ptr"):
        import cupy

        address, stream = handle.ptr, queue or cupy.cuda.get_current_stream()
        return lambda offset, nbytes, value=7: cupy.cuda.runtime.memsetAsync(
            address + offset, value, nbytes, stream.ptr
        )
    import pyopencl as cl

    queue = queue or devmem.context().queue
    kernel = cl.Kernel(cl.Program(queue.context, SOURCE).build(), "poke")
    kernel.set_arg(0, handle)

    def write(offset, nbytes, value=7):
        kernel.set_arg(1, np.int64(offset))
        kernel.set_arg(2, np.uint8(value))
        cl.enqueue_nd_range_kernel(queue, kernel, (nbytes,), None)

    return write


def write_at(handle, offset, nbytes, value=7, queue=None):
    writer(handle, queue)(offset, nbytes, value)


@pytest.fixture
def stray():
    return write_at


@pytest.fixture
def late_writer():
    return writer

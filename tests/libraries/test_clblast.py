"""CLBlast is a C library with an OpenCL loader of its own. It is handed devmem's memory by address."""

import ctypes
import threading
from contextlib import ExitStack

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem
from tests import debian
from tests.support import ROOT

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

ROW_MAJOR, NOT_TRANSPOSED, SIDE = 101, 111, 48
A, B = np.random.default_rng(0).integers(0, 9, (2, SIDE, SIDE)).astype(np.float32)


@pytest.fixture(scope="module")
def multiply():
    prefix = ROOT / "build" / "clblast"
    if not list(prefix.glob("usr/lib/*/libclblast.so.1")):
        debian.unpack("libclblast1", prefix)
    gemm = ctypes.CDLL(str(next(prefix.glob("usr/lib/*/libclblast.so.1")))).CLBlastSgemm
    size, address = ctypes.c_size_t, ctypes.c_void_p

    def multiply(queue, a, b, out):
        a, b, out = [(address(each.int_ptr), size(0), size(SIDE)) for each in (a, b, out)]
        layout, sizes = (ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED), [size(SIDE)] * 3
        on = ctypes.byref(address(queue.int_ptr))
        return gemm(*layout, *sizes, ctypes.c_float(1), *a, *b, ctypes.c_float(0), *out, on, None)

    return multiply


@pytest.fixture(scope="module")
def queue():
    """One for all the tests, as CLBlast builds its kernels again for each context."""
    return cl.CommandQueue(cl.create_some_context(False))


@pytest.fixture(params=["", "--pool", "--sanitize"])
def flags(request, queue, backend):
    with ExitStack() as stack:
        stack.enter_context(devmem.context(queue.context))
        if request.param:
            stack.enter_context(devmem.install(pool=request.param == "--pool"))
        if request.param == "--sanitize":
            stack.enter_context(devmem.sanitize())
        yield


def test_a_late_product_reaches_its_buffer_and_no_other(multiply, queue, flags):
    gate = cl.UserEvent(queue.context)
    with devmem.to_device(A) as a, devmem.zeros(A.shape, A.dtype) as out, devmem.scope():
        b = cl_array.to_device(queue, B)
        assert multiply(queue, a.data, b.data, out.data) == 0  # It builds its kernels.
        out.fill(0)
        cl.enqueue_barrier(queue, wait_for=[gate])
        with devmem.alloc(A.shape, A.dtype) as unwanted:
            assert (
                multiply(queue, a.data, b.data, unwanted.data)
                == multiply(queue, a.data, b.data, out.data)
                == 0
            )
        a.close()
        del b
        newcomers = [devmem.to_device(-A) for _ in range(4)]
        threading.Timer(0.2, gate.set_status, [0]).start()
        assert (out.get() == A @ B).all() and all((each.get() == -A).all() for each in newcomers)


def test_it_finds_a_buffer_too_small_whatever_the_pool_has_cached(multiply, queue, flags):
    devmem.alloc(A.shape, A.dtype).close()
    with devmem.to_device(A) as a, devmem.alloc(A.nbytes - 512) as short:
        plain = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, short.nbytes)
        assert multiply(queue, a.data, a.data, short.data) == multiply(queue, a.data, a.data, plain) != 0

"""While tracking is on, a wrong use of a plain buffer is refused, and no right one is."""

import ctypes

import numpy as np
import pyopencl as cl
import pytest

import devmem
from tests.support import here

from . import client

pytestmark = [pytest.mark.only("opencl"), pytest.mark.exact_figures]

SOURCE = "kernel void store(global ulong *x, ulong value) { x[0] = value; }"
RW = cl.mem_flags.READ_WRITE


@pytest.fixture
def queue(backend):
    with devmem.install():
        yield cl.CommandQueue(devmem.context().handle)


@pytest.fixture
def store(queue):
    return cl.Program(queue.context, SOURCE).build().store


def read(queue, buffer):
    host = np.zeros(1, np.uint64)
    cl.enqueue_copy(queue, host, buffer)
    return host[0]


USES = {
    "launch": lambda queue, store, buffer: store(queue, (1,), None, buffer, np.uint64(1)),
    "download": lambda queue, store, buffer: read(queue, buffer),
    "fill": lambda queue, store, buffer: cl.enqueue_fill_buffer(queue, buffer, np.uint8(0), 0, 8),
    "size": lambda queue, store, buffer: buffer.size,
    "slice": lambda queue, store, buffer: buffer.get_sub_region(0, 8),
}


@pytest.mark.parametrize("name", USES)
def test_a_released_buffer_is_refused(queue, store, name):
    buffer, made = cl.Buffer(queue.context, RW, 8), here()
    buffer.release()
    with pytest.raises(devmem.ReleasedError, match=f"{made} .* released at .*{here(-1)}") as caught:
        USES[name](queue, store, buffer)
    assert isinstance(caught.value, cl.LogicError)


def test_an_argument_that_has_died_is_refused_even_if_another_buffer_has_its_address(queue, store):
    store.set_args(cl.Buffer(queue.context, RW, 8), np.uint64(7))
    if queue.device.platform.name == "rusticl":
        pytest.skip("this driver keeps a kernel's arguments")
    heirs = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1)) for _ in range(30)]
    with pytest.raises(devmem.ReleasedError, match=here(-4)):
        cl.enqueue_nd_range_kernel(queue, store, (1,), None)
    assert not any(read(queue, each) for each in heirs)
    store(queue, (1,), None, heirs[0], np.uint64(7))
    assert read(queue, heirs[0]) == 7


@pytest.mark.parametrize("name", ["launch", "download"])
def test_a_buffer_of_another_context_is_refused(queue, store, name):
    other = cl.Context([queue.device])
    buffer, made = cl.Buffer(other, RW, 8), here()
    with pytest.raises(devmem.DevmemError, match=f"{made} .* another OpenCL context") as caught:
        USES[name](queue, store, buffer)
    assert caught.value.code == cl.status_code.INVALID_CONTEXT


def test_a_release_too_many_is_kept_from_the_driver(queue, caplog):
    buffer, made = cl.Buffer(queue.context, RW, 8), here()
    twin = cl.Buffer.from_int_ptr(buffer.int_ptr, retain=False)
    del buffer, twin
    assert made in caplog.text and "released more often" in caplog.text


def test_a_number_that_equals_a_freed_or_foreign_handle_is_only_a_number(queue, store):
    target, other = cl.Buffer(queue.context, RW, 8), cl.Context([queue.device])
    foreign = cl.Buffer(other, RW, 8)
    for number in (cl.Buffer(queue.context, RW, 8).int_ptr, foreign.int_ptr):
        store(queue, (1,), None, target, np.uint64(number))
        assert read(queue, target) == number


def test_a_buffer_that_dies_during_an_exception_leaves_that_exception_alone(queue):
    with pytest.raises(ZeroDivisionError):
        eval("[cl.Buffer(queue.context, RW, 8), 1 / 0]")
    assert devmem.snapshot().external_bytes == 0


def test_what_unseen_code_retains_or_makes_is_never_taken_for_freed(queue, store):
    buffer = cl.Buffer(queue.context, RW, 8)
    address = buffer.int_ptr
    client.unseen("clRetainMemObject", ctypes.c_int, 1)(address)
    store.set_args(buffer, np.uint64(3))
    buffer.release()
    cl.enqueue_nd_range_kernel(queue, store, (1,), None).wait()
    assert read(queue, cl.Buffer.from_int_ptr(address, retain=False)) == 3
    create = client.unseen("clCreateBuffer", ctypes.c_size_t, 5)
    for value in range(50):  # Most of these get the address of the one before.
        cl.Buffer(queue.context, RW, 8).release()
        theirs = cl.Buffer.from_int_ptr(create(queue.context.int_ptr, RW, 8, 0, 0), retain=False)
        store(queue, (1,), None, theirs, np.uint64(value))
        assert read(queue, theirs) == value

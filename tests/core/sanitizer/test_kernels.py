"""Mistakes as real kernels make them, in devmem's buffers and in a script's own."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest

import devmem

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]


def kernel(context, statement, kind="float"):
    source = f"kernel void k(global {kind} *x, global {kind} *y) {{ int i = get_global_id(0); {statement}; }}"
    return cl.Kernel(cl.Program(context, source).build(), "k")


@pytest.mark.parametrize(
    "statement", ["y[i] = x[i]", "y[i] = 2 * x[i]", "y[i] += 1", "y[i] *= 2", "y[i] += x[i]"]
)
@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("double", "f8"), ("int", "i4")])
def test_arithmetic_on_the_guards_changes_them(statement, kind, dtype):
    context = devmem.context()
    if kind == "double" and "cl_khr_fp64" not in context.queue.device.extensions:
        pytest.skip("this driver has no doubles")
    with devmem.sanitize(), devmem.zeros(1000, dtype) as x, devmem.zeros(1000, dtype) as y:
        kernel(context.handle, statement, kind)(context.queue, (1024,), None, x.data, y.data)
        with pytest.raises(devmem.CorruptionError, match=rf"^{24 * y.dtype.itemsize} bytes .* 1000 to 1023"):
            y.get()


def test_a_views_handle_that_is_left_on_a_kernel_is_refused():
    context = devmem.context()
    left = kernel(context.handle, "y[i] += 1")
    with devmem.sanitize(), devmem.zeros(8, "f4") as other:
        with devmem.zeros(2048, "f4") as buf:
            left.set_args(other.data, buf[1024:].data)
        with pytest.raises(devmem.ReleasedError, match=r"8\.0 KiB buffer .* was closed at"):
            cl.enqueue_nd_range_kernel(context.queue, left, (4,), None)


@pytest.fixture
def queue(rig):
    return rig.foreign_queue()


HOST = np.arange(1000, dtype=np.float32)
MAKERS = {
    "buffer": lambda q: cl.Buffer(q.context, cl.mem_flags.READ_WRITE, 4000),
    "write-only": lambda q: cl.Buffer(q.context, cl.mem_flags.WRITE_ONLY, size=4000),
    "copied": lambda q: cl.Buffer(q.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=HOST),
    "array": lambda q: cl_array.to_device(q, HOST).data,
    "pooled": lambda q: (
        cl_array.empty(q, 1000, "f4", allocator=cl.tools.MemoryPool(cl.tools.ImmediateAllocator(q))).data
    ),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("ending", ["release", "drop", "keep"])
def test_a_scripts_own_memory_is_guarded_on_any_queue(queue, name, ending):
    ramp = kernel(queue.context, "y[i] = i")
    where = "indices 1000 to 1023" if name in ("array", "pooled") else "bytes 4000 to 4095"
    raises = pytest.raises(devmem.CorruptionError, match=f"^96 bytes .*test_kernels.py.* {where}")
    with devmem.install(), raises, devmem.sanitize():
        memory = MAKERS[name](queue)
        assert isinstance(memory, cl.Buffer) and memory.size == 4000
        ramp(cl.CommandQueue(queue.context), (1024,), None, memory, memory)
        if ending == "release":
            memory.release()
        elif ending == "drop":
            del memory


def test_guarded_memory_that_outlives_its_context_goes_back_with_its_last_handle(queue):
    with devmem.install(), devmem.sanitize():
        memory = MAKERS["buffer"](queue)
    devmem.release_all()
    assert devmem.snapshot().reserved_bytes > 0
    del memory
    assert devmem.snapshot().reserved_bytes == 0


def test_a_scripts_buffers_behave_as_before(queue):
    flags, host = cl.mem_flags, np.empty(32, np.float32)
    with devmem.install(), devmem.sanitize():
        copied = cl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=HOST)
        assert copied.flags & flags.READ_ONLY
        for part in (copied[1024:1152], copied.get_sub_region(1024, 128)):
            cl.enqueue_copy(queue, host, part)
            assert host.tolist() == list(range(256, 288))
        shared = cl.Buffer(queue.context, flags.USE_HOST_PTR, hostbuf=host)
        assert shared.hostbuf is host and np.isnan(cl_array.empty(queue, 3, "f4").get()).all()
        with pytest.raises(cl.LogicError, match="INVALID_BUFFER_SIZE"):
            cl.Buffer(queue.context, flags.READ_WRITE, 0)

"""What is particular to PyOpenCL."""

import dataclasses
import gc
import threading

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.clmath
import pyopencl.tools
import pytest

import devmem
from tests.support import MiB, eventually, held, run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]


def test_data_is_a_real_buffer_of_the_exact_size_that_kernels_take():
    source = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"
    with devmem.to_device([1, 2, 3], np.float32) as buf, devmem.alloc(0) as empty:
        kernel = cl.Program(buf.context.handle, source).build().twice
        kernel.set_args(buf.data)
        gc.collect()
        buf.data.release()
        cl.enqueue_nd_range_kernel(buf.queue, kernel, (3,), None)
        assert (type(buf.data), buf.data.size, empty.data) == (cl.Buffer, 12, None)
        assert buf.get().tolist() == [2, 4, 6]


def test_results_come_from_the_buffers_pool_and_outlive_it():
    with devmem.Pool(limit="1MiB"), devmem.scope():
        array = devmem.to_device(np.ones(100_000, np.float32)).detach()
        result = array.array + 1
        assert held() == (800_000, 0) and devmem.snapshot().sites[0].file == __file__
        with pytest.raises(devmem.OutOfMemoryError):
            result + 1
    assert held() == (0, 400_000)
    assert cl_array.sum(result * 2).get() == 400_000


def test_every_use_of_an_array_raises_after_close():
    with devmem.zeros((2, 2), np.float32) as buf:
        a, plain = buf.array, cl_array.zeros(buf.queue, (2, 2), np.float32)
        views = [a, a.T, a.with_queue(buf.queue), a.ravel()]
    for view in views:
        for use in (view.get, view.copy, view.map_to_host, lambda v=view: v.data, lambda v=view: v.fill(1)):
            with pytest.raises(devmem.ReleasedError):
                use()
    for use in (lambda: plain + a, lambda: cl_array.sum(a), lambda: pyopencl.clmath.sin(a), lambda: a[0]):
        with pytest.raises(devmem.ReleasedError):
            use()


def test_a_host_mapping_retains_the_memory():
    with devmem.to_device(np.arange(6)) as buf:
        mapped = buf.array.map_to_host()[2:]
    with devmem.zeros(6, int) as new:
        new.get()
        assert mapped.tolist() == [2, 3, 4, 5] and held() == (48, 48)
    del mapped
    assert eventually(lambda: held() == (0, 0))  # The driver unmaps in its own time.


@pytest.mark.parametrize(
    "read",
    [
        lambda array, queue: array.with_queue(queue) + 0,
        lambda array, queue: array.copy(queue=queue),
        lambda array, queue: cl_array.max(array, queue=queue),
        lambda array, queue: cl_array.zeros(queue, array.shape, array.dtype) + array.with_queue(None),
    ],
    ids=["with_queue", "method", "reduction", "other operand"],
)
@pytest.mark.parametrize("of_result", [False, True])
def test_reading_an_array_on_another_queue_holds_back_reuse(rig, read, of_result):
    other = rig.queue()
    with devmem.to_device(np.full(1024, 7, np.int32)) as buf, devmem.alloc(1, queue=other) as blocker:
        release = rig.write_late(other, blocker.data, 0, 1)
        result = read(buf.array * 1 if of_result else buf.array, other)
    with devmem.scope():
        newcomers = [devmem.to_device(np.zeros(1024, np.int32)) for _ in range(3)]
        release()
        assert (result.get() == 7).all() and not newcomers[0].get().any()


@pytest.mark.parametrize("how", ["with_queue", "allocator"])
def test_scratch_arrays_on_another_queue_hold_back_reuse(rig, how):
    other = rig.queue()
    with devmem.to_device(np.ones(4096, np.int32)) as buf, devmem.alloc(1, queue=other) as blocker:
        array = buf.array.with_queue(other)
        release = rig.write_late(other, blocker.data, 0, 1)
        if how == "with_queue":
            cl_array.cumsum(array)
        else:
            cl_array.empty(other, 1024, np.int32, allocator=array.allocator).fill(7)
        with devmem.scope():
            newcomers = [devmem.to_device(np.zeros(1 << n, np.uint8)) for n in range(7, 15) for _ in range(4)]
            release()
            other.finish()
            assert not any(new.get().any() for new in newcomers)


def test_an_entered_queue_is_adopted_again_after_release_all(rig):
    with devmem.context(queue := rig.foreign_queue()):
        devmem.release_all()
        with devmem.alloc(1) as buf:
            assert buf.queue is queue


def test_adopting_a_queue_per_call_does_not_pile_up_caches(rig):
    for _ in range(20):
        with devmem.context(rig.queue()), devmem.alloc(8 * MiB):
            pass
    now = devmem.snapshot()
    assert (now.reserved_bytes, now.context_count) == (8 * MiB, 21)


def test_pyopencls_own_pool_fails_the_ordering_test(rig):
    first, second = rig.queue(), rig.queue()
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(first))
    release = rig.write_late(first, pool.allocate(1024), 0xEE, 1024)
    new = pool.allocate(1024)
    cl.enqueue_copy(second, new, np.ones(1024, np.uint8))
    release()
    first.finish()
    assert (rig.read(second, new, 1024) == 0xEE).all()


def test_release_all_ends_the_native_context(caplog):
    probe = cl.Context.from_int_ptr(devmem.context().handle.int_ptr)
    context, pool = devmem.context(), devmem.Pool()
    still_referenced = [devmem.to_device(np.ones(9, np.float32)), pool.zeros(MiB, np.uint8)]
    assert cl_array.sum(still_referenced[0].array * 2).get() == 18
    devmem.release_all()
    assert probe.reference_count == 1 and context.closed
    assert "lives on" in caplog.text  # The probe itself.


def test_an_adopted_queue_is_used_and_stays_usable(rig):
    queue = rig.foreign_queue()
    context = devmem.context(queue)
    assert context.queue is queue and devmem.context(queue) is context and context.handle == queue.context
    allocator = context.pool.allocator
    with devmem.alloc(1, queue=cl.CommandQueue(queue.context)) as buf:
        assert buf.context is context
    devmem.release_all()
    assert (cl_array.arange(queue, 4, dtype=np.int32, allocator=allocator) * 2).get().tolist() == [0, 2, 4, 6]


def test_a_queue_retired_by_its_with_block_still_orders_reuse(rig):
    with cl.CommandQueue(devmem.context().handle) as queue, devmem.zeros(MiB, np.uint8, queue=queue):
        pass
    with devmem.zeros(MiB, np.uint8) as buf:
        assert not buf.get().any()


def test_releasing_an_allocators_buffer_returns_it_at_once():
    handle = devmem.context().pool.allocator(100)
    assert held() == (100, 0)
    handle.release()
    assert held() == (0, 0)


def test_arithmetic_racing_with_close_completes_or_raises():
    if devmem.context().queue.device.platform.name == "Oclgrind":
        pytest.skip("Oclgrind cannot run work from several threads")

    outcomes = []

    def compute(array):
        try:
            while True:
                outcomes.append(bool(((array + 0).get() == 3).all()))
        except devmem.ReleasedError:
            pass

    for _ in range(30):
        with devmem.to_device(np.full(256, 3, np.int32)) as buf:
            thread = threading.Thread(target=compute, args=(buf.array,))
            thread.start()
            buf.get()
        with devmem.zeros(256, np.int32):
            thread.join()
    assert all(outcomes)


def test_untracked_bytes_follow_the_resident_set(rig):
    devmem.context()
    rig.driver_bytes()  # It empties malloc's free pages.
    before = devmem.snapshot()
    below_devmem = np.ones(64 * MiB, np.uint8)
    with devmem.zeros(128 * MiB, np.uint8) as buf:
        buf.get(stop=1)
        assert (devmem.snapshot() - before).untracked_bytes == pytest.approx(below_devmem.size, abs=8 * MiB)


def test_pyopencl_ctx_picks_the_default_device():
    code = "import devmem; print(devmem.context().device.id)"
    last = len(cl.get_platforms()[0].get_devices()) - 1  # PoCL gives the tests two.
    assert run(code, env={"PYOPENCL_CTX": f"0:{last}"}).stdout == f"opencl:{last}\n"
    with pytest.raises(AssertionError, match="NoDeviceError: PYOPENCL_CTX='nothing'"):
        run(code, env={"PYOPENCL_CTX": "nothing"})


def test_the_driver_decides_how_large_one_allocation_can_be(monkeypatch):
    # NVIDIA's driver gives more than it says. PoCL does the same once its figure is understated.
    device = devmem.context()._device
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, max_alloc_bytes=MiB))
    with devmem.zeros(4 * MiB, np.uint8) as buf:
        assert buf.get(start=4 * MiB - 1).tolist() == [0]
    monkeypatch.undo()
    with pytest.raises(devmem.OutOfMemoryError, match="the largest single allocation"):
        devmem.alloc(device.info.max_alloc_bytes + 1)


def test_install_counts_none_of_devmems_own_objects():
    with devmem.install(), devmem.alloc(MiB), devmem.pinned(MiB):
        now = devmem.snapshot()
        assert (now.external_bytes, now.live_bytes, now.context_count) == (0, MiB, 1)

"""Under `install(pool=True)`, a script may use an array's memory on any queue without telling devmem."""

import gc

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem
from tests.rigs import flush
from tests.support import KiB, MiB, run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

ONES = np.ones(KiB, np.uint8)


@pytest.fixture
def queue(rig):
    return rig.foreign_queue()


def test_with_one_queue_a_loop_reuses_its_blocks_at_once(queue):
    with devmem.install(pool=True):
        x = cl_array.zeros(queue, MiB, np.float32)
        for _ in range(50):
            x = x + 1
        assert (x.get() == 50).all() and devmem.snapshot().reserved_bytes == 8 * MiB


@pytest.mark.parametrize("made", ["before install", "before the array", "after the array"])
@pytest.mark.parametrize("is_dropped", [False, True])
def test_reuse_waits_for_a_raw_write_on_another_queue(rig, queue, made, is_dropped):
    other = cl.CommandQueue(queue.context) if made == "before install" else None
    with devmem.install(pool=True):
        other = cl.CommandQueue(queue.context) if made == "before the array" else other
        old = cl_array.empty(queue, KiB, np.uint8)
        other = other or cl.CommandQueue(queue.context)
        release = rig.write_late(other, old.data, 0xEE, KiB)
        last = cl.enqueue_marker(other)
        if is_dropped:
            del other
        del old
        new = cl_array.to_device(queue, ONES)
        release()
        last.wait()
        assert (new.get() == 1).all()


@pytest.mark.parametrize("is_late", [False, True])
def test_another_queue_does_not_overtake_a_blocks_previous_owner(rig, queue, is_late):
    with devmem.install(pool=True):
        other = None if is_late else cl.CommandQueue(queue.context)
        old = cl_array.empty(queue, KiB, np.uint8)
        release = rig.write_late(queue, old.data, 0xEE, KiB)
        del old
        new = cl_array.empty(queue, KiB, np.uint8)
        for each in (other or cl.CommandQueue(queue.context), cl.CommandQueue(queue.context)):
            rig.write(each, new.data, 1, KiB)
            written = cl.enqueue_marker(each)
            flush(each)
        release()
        written.wait()
        queue.finish()
        assert (new.get() == 1).all()


def test_an_out_of_order_queue_counts_as_several(rig, queue):
    flags = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with devmem.install(pool=True):
        unordered = cl.CommandQueue(_kept := cl.Context(queue.context.devices), properties=flags)
        old = cl_array.empty(unordered, KiB, np.uint8)
        release, place = rig.write_late(unordered, old.data, 0xEE, KiB), rig.place(old.data)
        del old
        assert rig.place(cl_array.empty(unordered, KiB, np.uint8).data) != place
        release()


def test_loops_over_several_queues_stay_right_and_bounded(queue):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("Oclgrind interprets kernels, and these have 250 million work items")
    with devmem.install(pool=True):
        queues = [queue, cl.CommandQueue(queue.context)]
        arrays = [cl_array.zeros(each, 2 * MiB, np.float32) for each in queues]
        for _ in range(60):
            arrays = [each + 1 for each in arrays]
        assert all((each.get() == 60).all() for each in arrays)
        assert devmem.snapshot().reserved_bytes <= 100 * MiB


def test_a_queue_for_each_step_leaves_none_behind(queue):
    with devmem.install(pool=True):
        cl_array.zeros(queue, KiB, np.float32)
        for step in range(200):
            with cl.CommandQueue(queue.context) as short_lived:
                assert (cl_array.zeros(short_lived, KiB, np.float32) + step).get()[0] == step
        assert sum(type(each) is cl._cl.CommandQueue for each in gc.get_objects()) < 40


def test_an_arrays_memory_passes_for_a_whole_buffer(queue):
    with devmem.install(pool=True):
        array = cl_array.to_device(queue, np.arange(KiB, dtype=np.int32))
        assert type(array) is cl_array.Array and array.allocator is None and array.data.size == array.nbytes
        part, retained = array.data[1024:1032], cl.Buffer.from_int_ptr(array.data.int_ptr)
        host = np.empty(2, np.int32)
        cl.enqueue_copy(queue, host, part)
        assert host.tolist() == [256, 257]
        del array, part
        assert not cl_array.zeros(queue, KiB, np.int32).get().any()
        cl.enqueue_copy(queue, host, retained)
        assert host.tolist() == [0, 1]
        assert cl_array.Array(queue.context, 4, np.int32).with_queue(queue).fill(3).get().tolist() == [3] * 4


def test_a_queue_class_that_was_imported_earlier_is_seen_and_restored():
    run("""
        import numpy as np, pyopencl as cl, pyopencl.array, devmem
        from pyopencl import CommandQueue
        from tests.rigs import OpenCLRig
        real, rig = CommandQueue, OpenCLRig()
        queue = CommandQueue(context := cl.create_some_context(False))
        with devmem.install(pool=True):
            old = cl.array.empty(queue, 64, "u1")
            other = CommandQueue(queue.context)
            release = rig.write_late(other, old.data, 0xEE, 64)
            del old
            new = cl.array.to_device(queue, np.ones(64, "u1"))
            release()
            other.finish()
            assert (new.get() == 1).all()
        assert CommandQueue is real is cl.CommandQueue
    """)


@pytest.mark.filterwarnings("error:Command queue used")
def test_a_queue_whose_with_block_has_ended_does_no_harm(queue):
    with cl.CommandQueue(queue.context) as retired:
        pass
    with devmem.install(pool=True):
        assert (cl_array.zeros(queue, KiB, np.float32) + 1).get().all()
        assert retired is not queue and (cl_array.zeros(queue, KiB, np.float32) + 2).get().all()

"""Ways to reach OpenCL memory that outlive the Python handle, or that change an array's queue."""

import sys
import threading

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.clrandom
import pytest

import devmem
from tests.support import eventually, held, run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

HOST = np.arange(1024, dtype=np.int32)


def plain_array():
    return cl_array.to_device(devmem.context().queue, HOST, allocator=devmem.context().pool.allocator)


def overwrite_free_memory():
    with devmem.scope():
        for newcomer in [devmem.alloc(HOST.shape, HOST.dtype) for _ in range(4)]:
            newcomer.fill(-1)
        devmem.context().synchronize()


def raw_mapping():
    with devmem.to_device(HOST) as buf:
        return cl.enqueue_map_buffer(buf.queue, buf.data, cl.map_flags.READ, 0, HOST.shape, HOST.dtype)[0]


def mapping_of_a_released_handle():
    queue, handle = devmem.context().queue, devmem.context().pool.allocator(HOST.nbytes)
    cl.enqueue_copy(queue, handle, HOST)
    mapping, _ = cl.enqueue_map_buffer(queue, handle, cl.map_flags.READ, 0, HOST.shape, HOST.dtype)
    handle.release()
    return mapping


@pytest.mark.parametrize(
    "make",
    [
        lambda: plain_array().map_to_host(),
        lambda: plain_array()[:].map_to_host(),
        raw_mapping,
        mapping_of_a_released_handle,
    ],
    ids=["plain array", "view", "raw", "released"],
)
def test_a_host_mapping_keeps_the_memory_until_it_goes(make):
    mapping = make()
    overwrite_free_memory()
    devmem.trim()
    assert (mapping == HOST).all() and sum(held()) == HOST.nbytes
    del mapping
    assert eventually(lambda: held() == (0, 0))


def test_releasing_a_results_data_revokes_its_views():
    with devmem.to_device(HOST) as buf:
        result = buf.array + 0
    view = result[2:]
    result.data.release()
    assert held() == (0, 0)
    for array in (result, view):
        with pytest.raises(devmem.ReleasedError, match=r"closed at .*test_handles\.py"):
            array.get()


def test_releasing_a_plain_arrays_data_retains_it_for_its_views():
    array = plain_array()
    view = array[2:]
    array.data.release()
    del array
    overwrite_free_memory()
    assert (view.get() == HOST[2:]).all() and held() == (0, HOST.nbytes)
    del view
    assert held() == (0, 0)


def assigned_queue(array, queue):
    array.queue = queue
    array.fill(7)


def assigned_queue_and_raw_call(array, queue):
    array.queue = queue
    cl.enqueue_fill_buffer(queue, array.data, np.int32(7), 0, array.nbytes)


@pytest.mark.parametrize(
    "write",
    [
        assigned_queue,
        assigned_queue_and_raw_call,
        lambda array, queue: cl.clrandom.fill_rand(array, queue, 7, 9),
    ],
    ids=["assigned", "assigned, raw call", "clrandom"],
)
def test_a_late_write_on_another_queue_does_not_reach_the_next_owner(rig, write):
    other = rig.queue()
    with devmem.alloc(1, queue=other) as blocker:
        release = rig.write_late(other, blocker.data, 0, 1)
        with devmem.zeros(HOST.shape, HOST.dtype) as old:
            write(old.array, other)
        with devmem.to_device(HOST) as new:
            release()
            other.finish()
            assert (new.get() == HOST).all()


def test_without_assertions_a_kernel_on_another_queue_still_holds_back_reuse():
    """Under -O, PyOpenCL lets a kernel take an array of another queue."""
    code = """
        import numpy as np, pyopencl as cl, pyopencl.elementwise, devmem
        context = devmem.context()
        other, hold = cl.CommandQueue(context.handle), cl.UserEvent(context.handle)
        kernel = cl.elementwise.ElementwiseKernel(context.handle, "int *x", "x[i] = 7")
        with devmem.zeros(1024, "i4") as old:
            kernel(old.array, queue=other, wait_for=[hold])
        with devmem.to_device(np.ones(1024, "i4")) as new:
            hold.set_status(cl.command_execution_status.COMPLETE)
            other.finish()
            print(set(new.get().tolist()))
    """
    assert run(code, env={"PYTHONOPTIMIZE": "1"}).stdout == "{1}\n"


def test_a_plain_array_on_the_first_other_queue_holds_back_reuse(rig):
    other, hold = rig.queue(), cl.UserEvent(devmem.context().handle)
    cl.enqueue_barrier(other, wait_for=[hold])
    cl_array.empty(other, HOST.shape, HOST.dtype, allocator=devmem.context().pool.allocator).fill(7)
    with devmem.to_device(HOST) as new:
        hold.set_status(cl.command_execution_status.COMPLETE)
        other.finish()
        assert (new.get() == HOST).all()


def test_a_close_between_setting_an_argument_and_the_launch_reaches_no_new_owner():
    """The thread stops at each line of PyOpenCL's kernel call in turn, while this one closes and reuses."""
    outcomes = []
    for stop_at in range(1, 100):
        reached, resume, lines = threading.Event(), threading.Event(), []

        def trace(frame, event, argument, stop_at=stop_at, reached=reached, resume=resume, lines=lines):
            if event == "line" and frame.f_code.co_filename.startswith("<"):
                lines.append(frame.f_lineno)
                if len(lines) == stop_at:
                    reached.set()
                    resume.wait(30)
            return trace

        def write(array, reached=reached, trace=trace):
            sys.settrace(trace)
            try:
                array += 7
                outcomes.append("ran")
            except devmem.ReleasedError:
                outcomes.append("raised")
            reached.set()

        with devmem.zeros(HOST.shape, HOST.dtype) as old:
            old.array.__iadd__(0)  # Build the kernel first.
            thread = threading.Thread(target=write, args=(old.array,))
            thread.start()
            assert reached.wait(30)
        with devmem.to_device(HOST) as new:
            resume.set()
            thread.join()
            assert (new.get() == HOST).all()
        if len(lines) < stop_at:
            break
    assert "ran" in outcomes and "raised" in outcomes and held() == (0, 0)

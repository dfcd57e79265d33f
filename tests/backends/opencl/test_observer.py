"""The order of commands on a buffer, and the launches that are refused, with no line added to the program."""

import functools
import pickle
import threading
import time
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem
from tests.rigs import flush
from tests.support import KiB, MiB, held, here, run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

ONES = np.ones(KiB, np.uint8)
SOURCE = """
kernel void sevens(global uchar *x) { x[get_global_id(0)] = 7; }
kernel void store(global ulong *x, ulong value) { x[0] = value; }
"""


def kernel(name="sevens", context=None):
    return cl.Kernel(cl.Program(context or devmem.context().handle, SOURCE).build(), name)


def later(release):
    threading.Timer(0.1, release).start()


@contextmanager
def without_waiting_for(release):
    """The block must end while some work is held back. If it hangs, that work is released in the end."""
    guard = threading.Timer(20, release)
    guard.start()
    try:
        yield
        assert guard.is_alive()
    finally:
        guard.cancel()
        release()


def download(buf):
    return buf.get_async().wait()


def copied(buf):
    with devmem.alloc(buf.shape, buf.dtype) as copy:
        copy.copy_from(buf)
        return copy.get()


@pytest.mark.parametrize("unordered", [False, True])
@pytest.mark.parametrize("read", [devmem.Buffer.get, download, copied, lambda buf: buf[5:].get()])
def test_a_read_comes_after_a_raw_write_on_any_queue(rig, read, unordered):
    with devmem.to_device(ONES) as buf:
        later(rig.write_late(rig.queue(unordered), buf.data, 7, KiB))
        assert (read(buf) == 7).all()


@pytest.mark.parametrize(
    "write", [lambda buf: buf.set(ONES), lambda buf: buf.fill(1), lambda buf: buf.set_async(ONES)]
)
def test_a_write_comes_after_raw_work_and_before_later_work(rig, write):
    first, second = rig.queue(), rig.queue()
    with devmem.alloc(KiB) as buf:
        handle = buf.data
        rig.read(second, handle, 1)  # So that this queue is not new to the buffer.
        later(rig.write_late(first, handle, 7, KiB))
        write(buf)
        assert (rig.read(second, handle, KiB) == 1).all()


@pytest.mark.parametrize("unordered", [False, True])
def test_a_new_queue_comes_after_the_work_on_the_buffers_own(rig, unordered):
    other = rig.queue(unordered)
    with devmem.to_device(ONES) as buf:
        later(rig.write_late(buf.queue, buf.data, 7, KiB))
        seen = [np.zeros(KiB, np.uint8) for _ in range(2)]
        cl.wait_for_events([cl.enqueue_copy(other, each, buf.data, is_blocking=False) for each in seen])
        assert (np.array(seen) == 7).all()


def test_two_queues_that_read_one_buffer_overlap(rig):
    other, gate = rig.queue(), cl.UserEvent(devmem.context().handle)
    with devmem.to_device(ONES) as buf, devmem.alloc(KiB) as target:
        cl.enqueue_copy(buf.queue, target.data, buf.data, wait_for=[gate])
        with without_waiting_for(lambda: gate.set_status(0)):
            assert rig.read(other, buf.data, KiB).all()


def test_a_queue_that_has_met_a_buffer_gets_no_more_waits(rig):
    other, sevens = rig.queue(), kernel()
    with devmem.to_device(ONES) as buf:
        sevens(other, (8,), None, buf.data).wait()
        with without_waiting_for(rig.write_late(buf.queue, buf.data, 1, 8)):
            sevens(other, (8,), None, buf.data, global_offset=(512,)).wait()


def test_later_work_on_a_queue_that_used_a_buffer_holds_up_no_transfer(rig):
    other = rig.queue()
    with devmem.zeros(KiB, np.uint8) as used, devmem.alloc(KiB) as unrelated:
        rig.write(other, used.data, 3, KiB)
        with without_waiting_for(rig.write_late(other, unrelated.data, 7, KiB)):
            assert (used.get() == 3).all()


def test_a_new_buffer_gets_its_content_while_the_default_queue_is_held_up(rig):
    other = rig.queue()
    with devmem.alloc(KiB) as unrelated, devmem.scope():
        release = rig.write_late(unrelated.queue, unrelated.data, 7, KiB)
        with without_waiting_for(release):
            zeros, ones = devmem.zeros(KiB, np.uint8), devmem.to_device(ONES)
            assert not rig.read(other, zeros.data, KiB).any() and rig.read(other, ones.data, KiB).all()


def test_a_transfer_keeps_its_place_in_the_buffers_own_queue():
    queue, gate, host = devmem.context().queue, cl.UserEvent(devmem.context().handle), np.zeros(KiB, np.uint8)
    with devmem.to_device(ONES) as source, devmem.zeros(KiB, np.uint8) as unrelated:
        copy = cl.enqueue_copy(queue, host, source.data, is_blocking=False, wait_for=[gate])
        later(lambda: gate.set_status(0))
        unrelated.get()
        assert host.all() and copy.command_execution_status == cl.command_execution_status.COMPLETE


@pytest.mark.exact_figures
def test_a_new_owner_on_another_queue_never_waits_for_a_user_event(rig):
    other = rig.queue()
    with devmem.alloc(40 * MiB) as old:
        release = rig.write_late(old.queue, old.data, 7, KiB)
    with without_waiting_for(release):
        for _ in range(2):
            with devmem.alloc(40 * MiB) as new:
                rig.write(other, new.data, 1, KiB)
                assert (rig.read(other, new.data, KiB) == 1).all()


@pytest.mark.exact_figures
def test_a_buffer_that_is_reused_at_once_is_still_ordered_on_another_queue(rig):
    own, other = rig.queue(), rig.queue()
    with devmem.alloc(KiB, queue=own) as old:
        address, release = old.data.int_ptr, rig.write_late(own, old.data, 7, KiB)
    devmem.alloc(KiB, queue=own).close()  # An owner in between, which does nothing.
    with devmem.alloc(KiB, queue=own) as new:
        rig.write(other, new.data, 1, KiB)
        flush(other)
        time.sleep(0.05)
        release()
        assert new.data.int_ptr == address and (new.get() == 1).all()


@pytest.mark.exact_figures
def test_a_loop_that_runs_ahead_on_another_queue_stays_bounded(rig):
    other = rig.queue()
    for step in range(60):
        with devmem.alloc(16 * MiB) as buf:
            rig.write(other, buf.data, step, 16 * MiB)
            assert devmem.snapshot().reserved_bytes <= 80 * MiB
    with devmem.to_device(np.ones(16 * MiB, np.uint8)) as last:
        other.finish()
        assert (last.get() == 1).all()


def test_synchronize_waits_for_a_queue_that_the_program_has_dropped(rig):
    with devmem.alloc(KiB) as buf:
        other, gate = rig.queue(), cl.UserEvent(buf.context.handle)
        write = cl.enqueue_fill_buffer(other, buf.data, np.uint8(7), 0, KiB, wait_for=[gate])
        del other
        later(lambda: gate.set_status(0))
        buf.context.synchronize()
        assert write.command_execution_status == cl.command_execution_status.COMPLETE


def test_finish_waits_for_work_that_devmem_has_flushed(rig):
    own, other = rig.queue(), rig.queue()
    with devmem.alloc(KiB, queue=own) as buf:
        gate = cl.UserEvent(own.context)
        write = cl.enqueue_fill_buffer(own, buf.data, np.uint8(7), 0, KiB, wait_for=[gate])
        rig.write(other, buf.data, 1, KiB)  # It must follow the first write, whose queue is flushed for that.
        later(lambda: gate.set_status(0))
        own.finish()
        assert write.command_execution_status == cl.command_execution_status.COMPLETE


def test_the_arrays_of_a_buffer_and_its_views_share_their_events():
    with devmem.zeros((4, 64), np.float32) as buf:
        assert buf.array.events is buf.array.events is buf[1:].array.events


def test_a_sub_buffer_retains_the_memory_and_orders_its_reuse(rig):
    other = rig.queue()
    with devmem.alloc(2 * KiB) as old:
        piece = old.data[KiB:]
    assert held() == (0, 2 * KiB)
    release = rig.write_late(other, piece, 7, KiB)
    piece.release()
    with devmem.to_device(np.ones(2 * KiB, np.uint8)) as new:
        release()
        other.finish()
        assert (new.get() == 1).all()


def test_a_buffer_can_be_used_while_a_closed_view_of_the_last_owner_has_work(rig):
    own = rig.queue()
    with devmem.alloc(2 * KiB, queue=own) as old:
        later(rig.write_late(own, old[KiB:].data, 7, KiB))
    with devmem.zeros(2 * KiB, np.uint8, queue=own) as new:
        assert not new.get().any()


def test_a_loop_that_launches_on_views_and_closes_at_once_runs_to_its_end():
    """PoCL 7 aborts if one of its own threads frees a sub-buffer just as the parent is used."""
    sevens, queue = kernel(), devmem.context().queue
    for _ in range(2000):
        with devmem.zeros((2, KiB), np.uint8) as buf:
            sevens(queue, (8,), None, buf[1].data)
            sevens(queue, (8,), None, buf.data[:KiB]).wait()
            assert buf.get()[:, 7:9].tolist() == [[7, 0], [7, 0]]


def test_a_loop_over_sub_buffers_of_a_tracked_buffer_runs_to_its_end():
    queue, host = devmem.context().queue, np.empty(KiB, np.uint8)
    with devmem.install():
        plain = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=ONES)
        for _ in range(5000):
            plain[:512].release()
            cl.enqueue_copy(queue, host, plain)
        plain.release()
    assert host.all() and devmem.snapshot().external_bytes == 0


def test_releasing_a_handle_lets_the_memory_go_and_leaves_an_open_buffer_alone():
    with devmem.to_device(ONES) as buf:
        buf.data.release()
        handle = buf.data
        assert (buf.get() == 1).all()
    handle.release()
    assert held() == (0, 0)


ENDINGS = {"reused": lambda: devmem.to_device(ONES), "given back": lambda: devmem.trim() and None}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("clones", [False, True])
def test_a_launch_on_a_closed_buffer_is_refused(ending, clones):
    sevens, queue = kernel(), devmem.context().queue
    if clones and not queue.device.version.startswith("OpenCL 3"):
        pytest.skip("this driver cannot clone a kernel")
    old, made = devmem.alloc(KiB), here()
    sevens.set_arg(0, old.data)
    sevens = sevens.clone() if clones else sevens
    _, closed = old.close(), here()
    with devmem.scope():
        new = ENDINGS[ending]()
        for _ in range(2):
            with pytest.raises(
                cl.LogicError, match=f"{made} .* closed at .*{closed}.* set the arguments"
            ) as caught:
                cl.enqueue_nd_range_kernel(queue, sevens, (KiB,), None)
        assert new is None or (new.get() == 1).all()
    assert (
        isinstance(caught.value, devmem.ReleasedError)
        and caught.value.code == cl.status_code.INVALID_MEM_OBJECT
    )
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with devmem.alloc(KiB) as fresh:
        sevens(queue, (KiB,), None, fresh.data)
        assert (fresh.get() == 7).all()
    with pytest.raises(cl.LogicError, match="INVALID_BUFFER_SIZE"):  # PyOpenCL's next error is its own.
        cl.Buffer(queue.context, 0, 0)


def test_a_launch_on_a_closed_buffer_that_a_handle_retains_runs(rig):
    sevens, queue = kernel(), devmem.context().queue
    with devmem.alloc(KiB) as buf:
        sevens.set_arg(0, handle := buf.data)
    cl.enqueue_nd_range_kernel(queue, sevens, (KiB,), None)
    assert (rig.read(queue, handle, KiB) == 7).all()


def test_a_number_that_equals_a_closed_buffers_handle_is_only_a_number():
    store = kernel("store")
    with devmem.alloc(1, np.uint64) as out:
        with devmem.alloc(KiB) as old:
            store.set_args(out.data, np.uint64(address := old.data.int_ptr))
        cl.enqueue_nd_range_kernel(out.queue, store, (1,), None)
        assert out.get().tolist() == [address]


def test_a_launch_on_a_buffer_of_another_context_is_refused(rig):
    queue = rig.foreign_queue()
    with devmem.alloc(KiB) as buf, pytest.raises(cl.LogicError) as caught:
        kernel(context=queue.context)(queue, (KiB,), None, buf.data)
    assert here(-2) in str(caught.value) and "with devmem.context(queue)" in str(caught.value)


def test_threads_that_launch_on_their_own_queues_keep_their_results(rig):
    if devmem.context().queue.device.platform.name == "Oclgrind":
        pytest.skip("Oclgrind cannot run work from several threads")

    def work(queue, sevens):
        for step in range(150):
            with devmem.to_device(np.full(KiB - step, step, np.uint8)) as buf:
                sevens(queue, (8,), None, buf.data)
                if step % 2:
                    results.append(buf.get().tolist() == [7] * 8 + [step] * (KiB - step - 8))

    results = []
    threads = [threading.Thread(target=work, args=(rig.queue(), kernel())) for _ in range(4)]
    for act in (threading.Thread.start, functools.partial(threading.Thread.join, timeout=100)):
        for each in threads:
            act(each)
    assert results == [True] * 300


def test_a_class_that_was_imported_by_name_is_tracked_limited_and_guarded():
    run("""
        from pyopencl import Buffer, MemoryError, create_some_context
        import pyopencl, devmem
        from devmem._core.ledger import ledger
        context, ledger.run_limit_for = create_some_context(False), lambda capacity: 1 << 20
        with devmem.install():
            kept = Buffer(context, 1, 1000)
            assert devmem.snapshot().external_bytes == 1000 and type(kept) is Buffer is pyopencl.Buffer
            try:
                Buffer(context, 1, 2 << 20)
            except MemoryError as error:
                assert isinstance(error, devmem.OutOfMemoryError) and "1.0 MiB limit" in str(error)
            else:
                raise AssertionError("it passed the limit")
            with devmem.sanitize():
                guarded = Buffer(context, 1, 500)
            assert devmem.snapshot().live_bytes == 500
    """)


def test_ctrl_c_inside_an_allocation_reaches_the_program(monkeypatch):
    from devmem._tracking.opencl import diversion

    def interrupt(*arguments):
        raise KeyboardInterrupt

    context = devmem.context().handle
    with devmem.install(), devmem.sanitize():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(diversion.BufferRequest, "divert", interrupt)
            cl.Buffer(context, 1, 8)
        assert cl_array.zeros(devmem.context().queue, 8, "u1").get().tolist() == [0] * 8


def test_where_it_cannot_attach_devmem_says_so_once_and_reuses_nothing():
    if devmem.context().queue.device.platform.name == "Oclgrind":
        pytest.skip("a flush on Oclgrind waits for user events, which only the observer sees")
    result = run("""
        import threading, numpy as np, pyopencl as cl, devmem
        from devmem._backends.opencl.observer import native
        from tests.rigs import OpenCLRig
        native.start, rig = lambda: False, OpenCLRig()
        other = rig.queue()
        with devmem.alloc(1024) as old:
            release = rig.write_late(other, old.data, 7, 1024)
            handle = old.data
        assert devmem.snapshot().retained_bytes == 1024
        del handle
        with devmem.to_device(np.ones(1024, "u1")) as new:
            release(), other.finish()
            assert ((new.array + 1).get() == 2).all() and new[512:].data.size == 512
            new.used_on(other)
            threading.Timer(0.1, rig.write_late(other, new.data, 5, 1024)).start()
            assert (new.get() == 5).all()
        devmem.release_all(), devmem.alloc(8).close()
        assert devmem.snapshot().reserved_bytes == 0
    """, env={"DEVMEM_SANITIZE": "0"})  # fmt: skip
    assert result.stderr.count("cannot watch OpenCL's calls") == 1


def test_importing_devmem_and_listing_devices_hook_nothing():
    run("""
        import ctypes, devmem, pyopencl
        from devmem._backends.opencl.observer import native
        devmem.devices(), devmem.snapshot()
        assert not native.sees_pyopencl()
        devmem.context()
        assert native.sees_pyopencl()
    """)

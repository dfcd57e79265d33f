"""The registry, teardown and the fork guard."""

import gc

import numpy as np
import pytest

import devmem
from tests.marks import needs
from tests.support import MiB, eventually, held, here, run

pytestmark = pytest.mark.usefixtures("backend")


def test_every_name_of_a_device_gives_one_context(backend):
    context = devmem.context()
    for name in (
        backend,
        f" {context.device.id.upper()} ",
        context.handle,
        context.queue,
        context.device,
        context,
    ):
        assert devmem.context(name) is context
    assert context.backend == backend and context.device in devmem.devices()
    assert devmem.snapshot().context_count == 1


@pytest.mark.parametrize(
    ("name", "words"), [("{}:99", "There are: "), ("gpu", "Use 'cuda'"), ("{}:-1", "no device")]
)
def test_a_bad_name_says_what_there_is(backend, name, words):
    with pytest.raises(devmem.NoDeviceError, match=words):
        devmem.context(name.format(backend))


def test_with_makes_a_context_current_and_tears_nothing_down(backend):
    default = devmem.context()
    last = [info.id for info in devmem.devices() if info.id.startswith(backend)][-1]
    with devmem.context(last) as other:
        buf = devmem.alloc(10)
        assert devmem.context() is other is buf.context
    assert devmem.context() is default and not buf.closed
    assert devmem.snapshot().devices[last].live_bytes == 10
    buf.close()


def test_a_foreign_queue_is_adopted_by_functions_and_refused_by_methods(rig):
    context, queue = devmem.context(), rig.foreign_queue()
    for source in (context, context.pool):
        with pytest.raises(ValueError, match="another context"):
            source.alloc(1, queue=queue)
    with context, devmem.to_device([1, 2], queue=queue) as buf:
        assert buf.queue is queue and buf.context is devmem.context(queue) is not context
        assert buf.get().tolist() == [1, 2]
    with pytest.raises(TypeError, match="queue must be"):
        devmem.alloc(1, queue="opencl")


def test_a_queue_that_was_used_before_follows_each_change_of_context(rig):
    def contexts():
        found = set()
        for _ in range(3):
            with devmem.alloc(1, queue=queue) as buf:
                assert buf.queue is queue
                found.add(buf.context)
        return found

    default, queue = devmem.context(), rig.queue()
    assert contexts() == {default}
    adopted = devmem.context(queue)
    assert contexts() == {adopted}
    with devmem.Pool() as pool:
        pool.alloc(1, queue=queue).close()
    with pytest.raises(devmem.ReleasedError):
        pool.alloc(1, queue=queue)
    devmem.release_all()
    assert contexts() == {devmem.context(queue)} and adopted.closed


def test_release_all_closes_everything_and_frees_it(rig):
    context, pool = devmem.context(), devmem.Pool()
    devmem.zeros(1, np.uint8).close()
    before = rig.driver_bytes()
    buffers = [source.zeros(48 * MiB, np.uint8) for source in (context, pool)]
    line = here(-1)
    context.synchronize()
    assert rig.driver_bytes() - before > 88 * MiB
    was_open = devmem.release_all()
    assert eventually(lambda: rig.driver_bytes() - before < 8 * MiB)
    assert was_open.live_count == 2 and line in str(was_open)
    assert context.closed and pool.closed and all(buf.closed for buf in buffers)
    after = devmem.snapshot()
    assert (after.reserved_bytes, after.context_count) == (0, 0)
    uses = [context.synchronize, context.__enter__, lambda: context.alloc(1), lambda: devmem.Pool(context)]
    for use in [*uses, lambda: context.queue, lambda: context.handle, lambda: context.pool]:
        with pytest.raises(devmem.ReleasedError):
            use()
    with devmem.to_device([5]) as fresh:
        assert fresh.context is not context and fresh.get() == 5


def test_release_all_never_frees_under_a_handle_and_says_so(rig, caplog):
    buf, line = devmem.to_device(np.full(MiB, 7, np.uint8)), here()
    handle, queue = buf.data, buf.queue
    devmem.release_all()
    assert held() == (0, MiB) and line in caplog.text
    with devmem.zeros(MiB, np.uint8):
        assert (rig.read(queue, handle, MiB) == 7).all()
    devmem.trim()
    del handle
    assert devmem.snapshot().reserved_bytes == 0


def test_release_all_finds_an_array_whose_pool_was_dropped():
    array = devmem.Pool().to_device([1, 2]).array
    gc.collect()
    devmem.release_all()
    assert held() == (0, 16) and array.get().tolist() == [1, 2]


def test_allocating_goes_on_after_release_all_inside_with():
    with devmem.context() as old:
        with devmem.Pool(limit="1MiB"):
            devmem.release_all()
            with pytest.raises(devmem.ReleasedError, match="pool"):
                devmem.alloc(8 * MiB)
        with devmem.to_device([3]) as buf:
            assert buf.context is not old and buf.context.device == old.device and buf.get() == 3


@needs("fork")
def test_a_forked_child_raises_at_once_and_exits_cleanly():
    result = run("""
        import os, sys, warnings, numpy as np, devmem, pytest
        warnings.simplefilter("error", ResourceWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        context, pool = devmem.context(), devmem.Pool()
        buf, dropped = devmem.zeros(2**26, np.uint8), devmem.alloc(8)
        devmem.alloc(8).close()
        for _ in range(20):
            buf.fill(7)
        if context.backend == "opencl" and "Intel" in context.queue.device.platform.name:
            context.synchronize()  # At exit that driver waits for queued work, which no child can finish.
        if not (child := os.fork()):
            calls = [
                buf.get, lambda: buf.data, lambda: devmem.alloc(8), lambda: pool.alloc(8), devmem.context,
                devmem.devices, devmem.trim, context.synchronize, devmem.Pool,
            ]
            for call in calls:
                with pytest.raises(devmem.ForkError, match="spawn"):
                    call()
            del dropped
            buf.close(), pool.close(), context.close(), devmem.release_all(), devmem.snapshot()
            sys.exit(5)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        assert (buf.get() == 7).all()
    """, timeout=60)  # fmt: skip
    assert result.stderr == ""


@needs("fork")
def test_a_child_forked_before_any_device_may_use_one():
    run("""
        import os, devmem
        devmem.snapshot()
        if not (child := os.fork()):
            with devmem.to_device([4]) as buf:
                os._exit(int(buf.get()[0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    """)

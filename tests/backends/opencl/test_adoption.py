"""devmem's memory goes into the context that the program already has."""

import pytest

from tests.support import run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

START = """
        import threading, warnings, numpy as np, pyopencl as cl, pyopencl.array, devmem
        warnings.simplefilter("error", cl.CommandQueueUsedAfterExit)
        devices = cl.get_platforms()[0].get_devices()
"""


def check(code, **env):
    return run(START + code, env={"DEVMEM_DEVICE": "", **env})


@pytest.fixture
def two_devices():
    import pyopencl as cl

    if len(cl.get_platforms()[0].get_devices()) < 2:
        pytest.skip("needs two devices")


@pytest.mark.parametrize("name", ["", "opencl", "opencl:0"])
def test_the_only_context_and_its_queue_are_the_default_in_every_thread(name):
    check("""
        queue = cl.CommandQueue(context := cl.Context(devices[:1]))
        theirs, seen = cl.array.zeros(queue, 4, "i4"), []
        thread = threading.Thread(target=lambda: seen.append(devmem.context()))
        thread.start(), thread.join()
        with devmem.to_device(np.arange(4, dtype="i4")) as buf:
            assert buf.queue == queue and (buf.array + theirs).get().tolist() == [0, 1, 2, 3]
        assert seen[0] is buf.context is devmem.context("opencl") is devmem.context(queue.context)
        assert devmem.context(queue) is buf.context and buf.context.queue is queue
        devmem.release_all()
        assert not theirs.get().any() and devmem.context().handle == queue.context
    """, DEVMEM_DEVICE=name)  # fmt: skip


PER_CALL = """
        def call(value):
            queue = cl.CommandQueue(context := cl.Context(devices[:1]))
            handle, array = devmem.to_device(np.full(4, value, "i4")).data, devmem.zeros(4, "i4").array
            program = cl.Program(context, "kernel void k(global int *x, global int *y) { *y = 2 * *x; }")
            program.build().k(queue, (1,), None, handle, array.data)
            assert (array + cl.array.zeros(queue, 4, "i4")).get()[0] == 2 * value
            return array
"""


def test_the_default_follows_a_program_that_makes_a_context_in_each_call():
    check(PER_CALL + """
        kept = call(1)
        for value in range(2, 5):
            call(value)
        assert kept.get()[0] == 2 and devmem.snapshot().context_count == 2
        del kept
        call(5)
        assert devmem.snapshot().context_count == 1
    """)  # fmt: skip


@pytest.mark.parametrize("ending", ["", "devmem.context(); del queue", "first.context.handle; del queue"])
def test_the_default_stays_while_the_program_may_still_use_it(ending):
    check(f"""
        queue = cl.CommandQueue(context := cl.Context(devices[:1]))
        first = devmem.alloc(4)
        {ending}
        other_queue = cl.CommandQueue(other := cl.Context(devices[:1]))
        assert devmem.alloc(4).context is first.context
    """)


def test_a_context_without_a_queue_is_adopted():
    check("""
        context = cl.Context(devices[:1])
        assert devmem.context().handle == context
    """)


def test_an_in_order_queue_is_preferred_and_one_whose_with_has_ended_is_not_used():
    check("""
        context = cl.Context(devices[:1])
        with cl.CommandQueue(context) as ended:
            pass
        unordered = cl.CommandQueue(context, properties=devices[0].queue_properties & 1)
        with cl.CommandQueue(context) as ordered:
            assert devmem.context().queue == (ordered if unordered.properties else unordered)
        with devmem.zeros(4, "i4") as buf:
            assert not (buf.array * 2).get().any()
    """)


def test_one_of_two_contexts_is_not_guessed_at_and_a_dropped_one_does_not_count():
    check("""
        first, second = cl.Context(devices[:1]), cl.Context(devices[:1])
        assert devmem.context().handle not in (first, second)
        devmem.release_all()
        second.itself = second
        del second
        assert devmem.context().handle == first
    """)


def test_a_context_that_devmem_made_earlier_is_not_the_programs():
    check("""
        old = devmem.context("opencl").handle
        queue = cl.CommandQueue(old)
        devmem.release_all()
        own = cl.Context(devices[:1])
        assert devmem.context().handle == own != old
    """)


def test_a_context_that_was_adopted_by_name_serves_as_the_default_too():
    check("""
        context = cl.Context(devices[:1])
        queue = cl.CommandQueue(context)
        assert devmem.context(context) is devmem.context() and devmem.snapshot().context_count == 1
    """)


def test_the_programs_device_is_followed_unless_another_is_named(two_devices):
    check("""
        context = cl.Context(devices[1:])
        assert devmem.context("opencl:0").handle != context
        assert devmem.context().handle == context and devmem.context().device.id == "opencl:1"
    """)


@pytest.mark.both_backends
def test_a_program_that_has_imported_cupy_gets_cuda():
    check("""
        import cupy
        context = cl.Context(devices[:1])
        assert devmem.context().backend == "cuda" and devmem.context("opencl").handle == context
    """)


@pytest.mark.parametrize("make", ["devmem.alloc(size).data", "cl.Buffer(context, 1, size)"])
@pytest.mark.parametrize("setting", ["", "devmem.sanitize()"])
def test_in_a_context_of_two_devices_memory_counts_where_it_is_used(two_devices, make, setting):
    check(f"""
        devmem.install(); {setting}
        context, kept, size = cl.Context(devices), [], devices[0].global_mem_size // 5
        queues = [cl.CommandQueue(context, each) for each in devices]
        for queue in reversed(queues):
            for _ in range(3):
                kept.append({make})
                cl.enqueue_copy(queue, kept[-1], np.zeros(1, "u1"))
        def in_use():
            each = devmem.snapshot().devices.values()
            assert all(0 <= device.cached_bytes for device in each)
            return [(device.live_bytes + device.external_bytes) / size for device in each]
        assert in_use() == [3, 3], in_use()
        kept.clear()
        assert in_use() == [0, 0]
        devmem.release_all()
        assert [each.reserved_bytes for each in devmem.snapshot().devices.values()] == [0, 0]
    """, POCL_MEMORY_LIMIT="1")  # fmt: skip

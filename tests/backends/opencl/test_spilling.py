"""A pool that spills, beside saved kernel arguments and other holders in OpenCL's terms."""

import numpy as np
import pyopencl as cl
import pytest

import devmem
from tests.core.pools.test_spilling import is_spilled, push_out
from tests.marks import needs
from tests.stress.test_faults import preload
from tests.support import ROOT, MiB, python, run

pytestmark = pytest.mark.only("opencl")
COUNT = 4096


@pytest.fixture
def pool(backend):
    with devmem.Pool(limit="1MiB", spill=True) as made:
        yield made


@pytest.fixture
def add_one(pool):
    source = "kernel void add_one(global int *x) { x[get_global_id(0)] += 1; }"
    return cl.Program(devmem.context().handle, source).build().add_one


def launch(kernel, count=COUNT):
    cl.enqueue_nd_range_kernel(devmem.context().queue, kernel, (count,), None)


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_launch_with_a_stale_argument_is_refused(pool, add_one, comes_back):
    buffer = devmem.zeros(COUNT, np.int32)
    add_one.set_args(buffer.data)
    launch(add_one)
    push_out(pool)
    newcomer = buffer.data if comes_back else devmem.zeros(COUNT, np.int32)
    with pytest.raises(devmem.ReleasedError, match=r"test_spilling.py.* is in a pool that spills.*Keep its"):
        launch(add_one)
    assert (buffer.get() == 1).all() and (comes_back or not newcomer.get().any())


@pytest.mark.parametrize("start", [0, 1024])
def test_a_saved_argument_is_good_while_its_handle_lives(pool, add_one, start):
    buffer = devmem.zeros(COUNT, np.int32)
    add_one.set_args(handle := buffer[start:].data)
    for _ in range(3):
        launch(add_one, COUNT - start)
        push_out(pool)
    del handle
    push_out(pool)
    assert is_spilled(buffer) and (buffer.get(start=start) == 3).all()
    with pytest.raises(devmem.ReleasedError, match="pool that spills"):
        launch(add_one, COUNT - start)


def mapping_of(buffer):
    return cl.enqueue_map_buffer(buffer.queue, buffer.data, cl.map_flags.READ, 0, (COUNT,), np.int32)[0]


HOLDERS = {
    "a sub-buffer": lambda buffer: buffer.data.get_sub_region(1024, 1024),
    "a mapping": mapping_of,
    "a retain by its bare address": lambda buffer: cl.Buffer.from_int_ptr(buffer.data.int_ptr + 0),
}


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize("closes", [False, True])
def test_all_that_holds_the_memory_in_opencl_keeps_it_on_the_device(pool, kind, closes):
    buffer = devmem.zeros(COUNT, np.int32)
    holder = HOLDERS[kind](buffer)
    if closes:
        buffer.close()
    push_out(pool)
    now = devmem.snapshot()
    assert (now.spilled_bytes, now.retained_bytes) == (0, buffer.nbytes * closes)
    del holder
    push_out(pool)
    now = devmem.snapshot()
    assert (now.spilled_bytes, now.retained_bytes) == (buffer.nbytes * (not closes), 0)


def test_a_closed_buffer_that_waits_for_a_user_event_holds_up_no_other(backend):
    run(
        """
        import numpy as np, devmem
        from tests.rigs import OpenCLRig
        rig = OpenCLRig()
        with devmem.Pool(limit="2MiB", spill=True):
            history = [devmem.to_device(np.full(1 << 20, byte, np.uint8)) for byte in range(4)]
            release = rig.write_late(rig.queue(), history[3].data, 9, 1 << 20)
            history.pop().close()
            assert [each.array[:1].get()[0] for each in history] == [0, 1, 2]
            assert devmem.to_device(np.ones(1 << 19, np.uint8)).get().all()
            release()
        """,
        timeout=60,
    )


def test_a_spill_does_not_wait_for_work_that_another_thread_queues_just_before_its_copy(backend):
    run(
        """
        import numpy as np, devmem
        from devmem._core.pools import spilling
        from tests.rigs import OpenCLRig
        rig, end_lease, releases = OpenCLRig(), spilling.end_lease, []

        def end_lease_then_use(*arguments):
            assert end_lease(*arguments)
            releases.append(rig.write_late(rig.queue(), buffer.data, 9, buffer.nbytes))
            return True

        spilling.end_lease = end_lease_then_use
        with devmem.Pool(spill=True) as pool:
            buffer = devmem.zeros(4096, np.uint8)
            pool.limit = 0
            releases.pop()()
            assert devmem.snapshot().spilled_bytes == 0 and (buffer.get() == 9).all()
        """,
        timeout=60,
    )


MIXED_SIZES = """
import random, numpy as np, devmem
rng = random.Random(0)
with devmem.Pool(limit="1MiB", spill=True):
    history = [devmem.zeros(rng.randrange(1, 1 << 19), np.uint8) for _ in range(40)]
    for _ in range(200):
        rng.choice(history).fill(1)
"""


@pytest.mark.exact_figures
@pytest.mark.parametrize("program", ["import adjoint_wave", MIXED_SIZES], ids=["the example", "mixed sizes"])
@needs("LD_PRELOAD")
def test_by_the_drivers_own_count_the_limit_is_never_passed(backend, program, tmp_path):
    count = "print(ctypes.c_long.in_dll(ctypes.CDLL(os.environ['LD_PRELOAD']), 'most_bytes').value)"
    result = python(
        "-c", f"{program}\nimport ctypes, os; {count}", env=preload(tmp_path), cwd=ROOT / "examples"
    )
    assert result.returncode == 0, result.stderr
    assert 0.9 * MiB < int(result.stdout.split()[-1]) <= MiB


def test_work_behind_a_user_event_gives_an_error_and_no_hang(pool, rig):
    buffer = devmem.zeros(1 << 20, np.uint8)
    release = rig.write_late(buffer.queue, buffer.data, 1, 1 << 20)
    with pytest.raises(devmem.OutOfMemoryError, match="waits for a user event"):
        devmem.alloc(1 << 20)
    release()
    with devmem.alloc(1 << 20):
        assert is_spilled(buffer) and (buffer.get() == 1).all()

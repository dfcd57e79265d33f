"""Pools cut, merge, limit and give back memory."""

import gc
import pickle
import re
import warnings

import numpy as np
import pytest

import devmem
from benchmarks import traces
from tests.support import KiB, MiB, eventually, held, here, run

pytestmark = pytest.mark.usefixtures("backend")

# The share of requests that may reach the driver. A whole buffer fits fewer of them than a segment that is
# split.
MOST_FETCHED = {"cuda": 0.1, "opencl": 0.3}
ALWAYS_NEW_SIZES = {
    "cuda": (traces.growing, traces.survivor),
    "opencl": (traces.growing, traces.survivor, traces.phases, traces.shrinking),
}


def test_leaving_a_pool_closes_its_buffers_and_frees_its_memory(rig):
    with devmem.zeros(1, np.uint8) as outside:
        outside.get()
        before = rig.driver_bytes()
        with devmem.Pool() as pool:
            inside = devmem.zeros(64 * MiB, np.uint8)
            inside.get(stop=1)
            assert rig.driver_bytes() - before > 56 * MiB
        assert pool.closed and inside.closed and not outside.closed
        assert eventually(lambda: rig.driver_bytes() - before < 8 * MiB)
    with pytest.raises(devmem.ReleasedError, match="pool"):
        pool.alloc(1)


def test_the_default_pool_survives_with_and_is_replaced_after_close():
    context = devmem.context()
    with context.pool as pool:
        buf = devmem.alloc(1)
    assert not buf.closed and not pool.closed
    pool.close()
    with devmem.alloc(1):
        assert buf.closed and not context.pool.closed


def test_a_dropped_pool_gives_back_its_cache_and_leaves_its_buffers_open():
    pool = devmem.Pool()
    buf = pool.to_device([1, 2])
    pool.alloc(8 * MiB).close()
    del pool
    assert devmem.snapshot().reserved_bytes < MiB and buf.get().tolist() == [1, 2]
    buf.close()
    assert devmem.snapshot().reserved_bytes == 0


@pytest.mark.only("cuda")
@pytest.mark.exact_figures
def test_a_segment_is_split_and_merged_again():
    devmem.alloc(16 * MiB).close()
    before = devmem.snapshot()
    with devmem.scope():
        parts = [devmem.alloc(4 * MiB) for _ in range(4)]
        for value, part in enumerate(parts):
            part.fill(value)
        assert [set(part.get()[:: 4 * MiB - 1]) for part in parts] == [{0}, {1}, {2}, {3}]
    devmem.alloc(16 * MiB).close()
    assert (devmem.snapshot() - before).driver_allocs == 0


@pytest.mark.parametrize("trace", traces.TRACES)
@pytest.mark.exact_figures
def test_reserved_memory_stays_near_the_peak_in_use(backend, trace):
    ratio, driver_share = traces.replay_on_devmem(trace())
    assert ratio <= {"cuda": 1.3, "opencl": 1.5}[backend]
    assert driver_share <= MOST_FETCHED[backend] or trace in ALWAYS_NEW_SIZES[backend]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.exact_figures
def test_the_policy_is_not_tuned_to_one_seed(backend, seed):
    ratio, driver_share = traces.replay_on_devmem(
        traces.variable_batch(seed, (8, 32, 32, 8, 128, 2, 16)[seed % 3 :])
    )
    assert ratio <= {"cuda": 1.4, "opencl": 1.5}[backend] and driver_share <= MOST_FETCHED[backend]


def test_out_of_memory_names_the_holders_and_the_pool_stays_usable():
    with devmem.Pool(limit="64MiB"):
        buffers, line = [devmem.alloc(4 * MiB) for _ in range(12)], here()
        with pytest.raises(devmem.OutOfMemoryError) as caught:
            devmem.alloc(32 * MiB)
        head, holder, advice = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
        assert "cannot allocate 32.0 MiB" in head and "48.0 MiB of the 64.0 MiB limit" in head
        assert "48.0 MiB in 12 buffers" in holder and line in holder and "why()" in advice
        devmem.close(buffers)
        with devmem.zeros(64 * MiB, np.uint8) as whole:
            assert not whole.get(stop=9).any()


def test_under_the_sanitizer_a_near_miss_is_still_blamed_on_the_limit():
    blamed = pytest.raises(devmem.OutOfMemoryError, match=r"5\.0 KiB of the 8\.0 KiB limit is in use")
    with devmem.sanitize(), devmem.Pool(limit=8192), devmem.alloc(5120), blamed:
        devmem.alloc(5120)


@pytest.mark.parametrize(("first", "survivor"), [(60, 4), (60, 31), (90, 6), (96, 6), (60, 0.001)])
@pytest.mark.parametrize("rounds", [1, 3])
def test_a_survivor_does_not_pin_a_segment_that_is_large_for_the_limit(first, survivor, rounds):
    with devmem.Pool(limit="100MiB"):
        for _ in range(rounds):
            devmem.alloc(first * MiB).close()
        with devmem.alloc(int(survivor * MiB)), devmem.alloc((97 - int(survivor)) * MiB) as rest:
            assert devmem.snapshot().live_bytes == int(survivor * MiB) + rest.nbytes


@pytest.mark.only("cuda")
@pytest.mark.exact_figures
def test_when_fragmentation_wins_the_error_says_how_much_is_fragmented_and_by_which_line():
    with devmem.Pool(limit="64MiB"):
        devmem.close([devmem.alloc(8 * MiB) for _ in range(8)])
        pairs, line = [(devmem.alloc(MiB), devmem.alloc(7 * MiB)) for _ in range(8)], here()
        devmem.close([large for _, large in pairs])
        with pytest.raises(devmem.OutOfMemoryError) as caught:
            devmem.alloc(32 * MiB)
        assert "56.0 MiB is free but fragmented" in str(caught.value)
        assert re.search(rf"56.0 MiB kept by \S*{line}", str(caught.value))


@pytest.mark.parametrize("limit", [1000, 10**6 + 1, 3 * MiB])
@pytest.mark.exact_figures
def test_a_buffer_as_large_as_the_limit_fits(limit):
    with devmem.Pool(limit=limit):
        devmem.alloc(1).close()
        with devmem.alloc(limit):
            assert devmem.snapshot().reserved_bytes == limit
            with pytest.raises(MemoryError):
                devmem.alloc(1)


@pytest.mark.exact_figures
def test_many_small_buffers_fill_a_limit_without_passing_it():
    with devmem.Pool(limit=MiB):
        buffers = [devmem.alloc(4 * KiB) for _ in range(256)]
        assert devmem.snapshot().reserved_bytes == sum(buf.nbytes for buf in buffers) == MiB


@pytest.mark.exact_figures
def test_a_full_pool_collects_garbage_before_it_gives_up():
    gc.disable()
    try:
        with devmem.Pool(limit="8MiB"), warnings.catch_warnings(action="ignore"):
            for _ in range(5):
                cycle = [devmem.alloc(6 * MiB)]
                cycle.append(cycle)
                del cycle
            assert devmem.snapshot().reserved_bytes == 6 * MiB
    finally:
        gc.enable()


def test_the_limit_is_read_as_bytes_and_lowering_it_trims():
    total = devmem.context().device.total_bytes
    with devmem.Pool(limit="50%") as pool:
        assert pool.limit == total // 2
        pool.alloc(8 * MiB).close()
        pool.limit = "1 mb"
        assert (pool.limit, devmem.snapshot().reserved_bytes) == (10**6, 0)
        with pytest.raises(devmem.InvalidSizeError, match="lots"):
            pool.limit = "lots"
        assert pool.limit == 10**6
        pool.limit = None
        assert pool.limit == total


def test_the_environment_sets_the_default_limit(monkeypatch):
    monkeypatch.setenv("DEVMEM_LIMIT", "2,5 GB")
    with pytest.raises(devmem.InvalidSizeError, match="DEVMEM_LIMIT='2,5 GB'"):
        devmem.context()
    monkeypatch.setenv("DEVMEM_LIMIT", ' "512m"\r')
    assert devmem.context().pool.limit == 512 * MiB


def test_the_largest_allocation_is_enforced():
    info = devmem.context().device
    with pytest.raises(devmem.OutOfMemoryError, match=r"largest single allocation .* [MG]iB"):
        devmem.alloc(info.max_alloc_bytes + 1)


@pytest.mark.exact_figures
def test_pools_on_one_device_share_its_size():
    run(
        """
        import devmem, pytest
        size = devmem.context().device.total_bytes // 5
        if size > 2**31:
            raise SystemExit  # A real GPU that other programs may be using.
        first, second = devmem.Pool(), devmem.Pool()
        taken = [first.alloc(size - 4096) for _ in range(5)]
        with pytest.raises(devmem.OutOfMemoryError, match="of the device's"):
            second.alloc(size)
        devmem.close(taken)
        second.alloc(size).close()
        """,
        env={"POCL_MEMORY_LIMIT": "1"},
    )


def test_the_allocators_arrays_are_tracked_and_own_their_memory(rig):
    before = devmem.snapshot()
    with devmem.Pool(limit="1MiB") as pool, devmem.scope():
        allocator = pool.allocator
        array = rig.library_array(allocator, 1000)
        array.set(np.full(1000, 3, np.uint8))
        assert held() == (1000, 0) and devmem.snapshot().sites[0].function == "library_array"
        with pytest.raises(rig.library_memory_error()) as caught:
            rig.library_array(allocator, 2 * MiB)
        copied = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copied, devmem.OutOfMemoryError) and "1.0 MiB limit" in str(copied)
    later = rig.library_array(allocator, 2 * MiB)
    assert held() == (2 * MiB, 1000) and (array.get() == 3).all()
    del array, later
    assert held() == (0, 0) and (devmem.snapshot() - before).leaked_count == 0


@pytest.mark.exact_figures
def test_with_pooling_off_each_buffer_is_one_driver_allocation(monkeypatch):
    monkeypatch.setenv("DEVMEM_POOL", "OFF")
    before = devmem.snapshot()
    for _ in range(3):
        with devmem.to_device([1, 2, 3], np.uint8) as buf:
            assert buf.get().tolist() == [1, 2, 3] and devmem.snapshot().reserved_bytes == 3
        assert devmem.snapshot().reserved_bytes == 0
    assert (devmem.snapshot() - before).driver_allocs == 3

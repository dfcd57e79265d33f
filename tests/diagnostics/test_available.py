"""`available_bytes()`: that much can be allocated, and no more."""

import numpy as np
import pytest

import devmem
from tests.marks import on_standin
from tests.support import MiB


def check_it_is_exact(expected):
    assert devmem.available_bytes() == expected
    with devmem.alloc(expected), pytest.raises(devmem.OutOfMemoryError):
        devmem.alloc(2 * MiB).close()


@pytest.mark.parametrize("is_sanitized", [False, True])
def test_it_is_the_limit_less_what_is_held_and_counts_the_cache_as_room(backend, is_sanitized):
    with devmem.Pool(limit="64MiB"), devmem.sanitize(is_sanitized):
        assert devmem.available_bytes() == 64 * MiB
        with devmem.alloc(8 * MiB) as closed:
            handle = closed.data
        devmem.alloc(10 * MiB).close()
        with devmem.alloc(16 * MiB):
            reserved = devmem.snapshot().reserved_bytes
            assert devmem.available_bytes() and devmem.snapshot().reserved_bytes == reserved
            check_it_is_exact(40 * MiB)
        del handle
        check_it_is_exact(64 * MiB)


def test_it_follows_the_current_pool_and_its_setting(backend, monkeypatch):
    monkeypatch.setenv("DEVMEM_LIMIT", "32MiB")
    with devmem.Pool(limit=1000) as pool:
        assert devmem.available_bytes() == 1000
        pool.close()
        with pytest.raises(devmem.ReleasedError):
            devmem.available_bytes()
    check_it_is_exact(32 * MiB)


@pytest.mark.exact_figures
def test_without_a_limit_it_is_the_device_less_all_that_is_known_to_be_held(rig):
    with devmem.Pool() as other:
        before = devmem.available_bytes()
        assert 0 < before <= devmem.context().device.total_bytes
        other.alloc(32 * MiB).close()
        with other.alloc(64 * MiB):
            array = rig.upload(np.zeros(16 * MiB, np.uint8))
            assert before - devmem.available_bytes() == 64 * MiB + array.nbytes


@pytest.mark.only("opencl")
def test_on_opencl_it_allows_for_plain_buffers_that_are_older_than_its_first_call(rig):
    array = rig.upload(np.zeros(16 * MiB, np.uint8))
    assert devmem.available_bytes() <= devmem.context().device.total_bytes - array.nbytes


def test_buffers_that_could_be_spilled_count_as_room(backend):
    with devmem.Pool(limit="8MiB", spill=True):
        history = [devmem.alloc(MiB) for _ in range(20)]
        handle = history[0].data
        assert devmem.available_bytes() == 7 * MiB
        with devmem.alloc(7 * MiB) as full:
            handle = handle, full.data
            assert devmem.available_bytes() == 0


@on_standin
@pytest.mark.only("cuda")
@pytest.mark.exact_figures
def test_on_cuda_it_heeds_the_driver_and_counts_cupys_cache_as_room(small_card):
    import cupy

    theirs = cupy.cuda.Memory(99 * MiB)  # It takes whole pages, and no hook sees it.
    cupy.empty(50 * MiB, np.uint8)
    devmem.alloc(20 * MiB).close()
    check_it_is_exact(256 * MiB - theirs.size - MiB)


def test_it_heeds_the_limit_of_devmem_run(backend, launch):
    code = """
        import numpy as np, devmem
        from tests.rigs import RIGS
        array = RIGS[devmem.context().backend]().upload(np.zeros(8 << 20, "u1"))
        with devmem.alloc(devmem.available_bytes()) as rest:
            print(rest.nbytes >> 20, devmem.available_bytes())
    """
    assert launch(code, "--limit", "32MiB").stdout == "24 0\n"

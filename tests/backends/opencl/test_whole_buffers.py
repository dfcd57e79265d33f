"""The OpenCL pool caches whole buffers."""

import pytest

import devmem
from tests.support import MiB

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend"), pytest.mark.exact_figures]


def fetches(nbytes):
    before = devmem.snapshot().driver_allocs
    devmem.alloc(nbytes).close()
    return devmem.snapshot().driver_allocs > before


def test_a_cached_buffer_serves_a_request_of_down_to_half_its_size():
    assert [fetches(each) for each in (4 * MiB, 4 * MiB, 2 * MiB, 2 * MiB - 1024)] == [
        True,
        False,
        False,
        True,
    ]


def test_the_buffer_that_has_been_idle_longest_goes_back_first():
    with devmem.alloc(64 * MiB):
        for size in (20, 7, 3):
            devmem.alloc(size * MiB).close()
        assert not fetches(20 * MiB)  # Now the one of 7 MiB is the oldest.
        # The peak is 64 + 44, so the pool may hold 162 MiB, and this request would take it to 138.
        assert fetches(44 * MiB) and devmem.snapshot().reserved_bytes == 138 * MiB
        assert fetches(52 * MiB)  # 174 MiB may be held, and not 190.
        assert devmem.snapshot().reserved_bytes == 160 * MiB and not fetches(44 * MiB)


def test_whatever_fits_a_limit_as_plain_buffers_fits_the_pool():
    with devmem.Pool(limit="12MiB"), devmem.scope():
        devmem.close([devmem.alloc(4 * MiB) for _ in range(3)])
        assert sum(devmem.alloc(3 * MiB).nbytes for _ in range(4)) == 12 * MiB


def test_buffers_that_are_still_busy_do_not_hide_one_that_is_free(rig):
    other = rig.queue()
    busy, free = [devmem.alloc(4096) for _ in range(100)], devmem.alloc(4096)
    for each in busy:
        rig.write_late(other, each.data, 1, 1)
    devmem.close(busy, free)
    with devmem.scope():
        before = devmem.snapshot().driver_allocs
        kept = [devmem.alloc(4096) for _ in range(5)]
        assert devmem.snapshot().driver_allocs - before == len(kept) - 1

"""`install()` sees CuPy's own allocations and changes none of them."""

import threading

import cupy
import numpy as np
import pytest

import devmem
from tests.support import MiB, here

pytestmark = [pytest.mark.only("cuda"), pytest.mark.usefixtures("backend")]


def external():
    return devmem.snapshot().external_bytes


def test_arrays_are_seen_in_every_thread_and_on_every_device():
    kept, last = [], cupy.cuda.runtime.getDeviceCount() - 1

    def allocate():
        with cupy.cuda.Device(last):
            kept.append(cupy.asarray(np.arange(100))[50:])

    with devmem.install():
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
        (site,) = devmem.snapshot().devices[f"cuda:{last}"].sites
        assert (site.function, site.live_bytes) == ("allocate", 800) and "held by kept[0]" in devmem.why()
        assert kept[0].get().tolist() == list(range(50, 100))
        kept.clear()
        assert external() == 0


def test_cupys_pool_serves_as_before_and_its_caches_are_no_leak():
    pool = cupy.get_default_memory_pool()
    with devmem.install(), devmem.no_leaks():
        address = cupy.empty(MiB, np.uint8).data.ptr
        cupy.cuda.alloc_pinned_memory(MiB)
        array = cupy.empty(MiB, np.uint8)
        assert (array.data.ptr, pool.used_bytes(), cupy.cuda.get_allocator()) == (address, MiB, pool.malloc)
        del array
    assert (pool.used_bytes(), pool.free_bytes()) == (0, MiB)


def test_allocators_set_later_are_seen_and_stay_after_close():
    devmem.alloc(1).close()  # The first allocation replaces these functions for good, whatever tracking does.
    previous, mine = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool()
    functions = (cupy.cuda.set_allocator, cupy.cuda.get_allocator, cupy.cuda.using_allocator)
    try:
        with devmem.install():
            with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
                managed = cupy.empty(10, np.uint8)
            with cupy.cuda.using_allocator(devmem.context().pool.allocator):
                ours = cupy.empty(1000, np.uint8)
            with cupy.cuda.using_allocator(None):
                raw = cupy.empty(1, np.uint8)
            cupy.cuda.set_allocator(mine.malloc)
            pooled, line = cupy.empty(100, np.uint8), here()
            assert external() == 110 + raw.size and devmem.snapshot().live_bytes == ours.nbytes
            assert line in str(devmem.snapshot()) and hasattr(managed.data.mem, "prefetch")
        assert (
            cupy.cuda.get_allocator() == mine.malloc and external() == 0 and mine.used_bytes() >= pooled.size
        )
        assert functions == (cupy.cuda.set_allocator, cupy.cuda.get_allocator, cupy.cuda.using_allocator)
    finally:
        cupy.cuda.set_allocator(previous)


def test_closing_under_a_threads_own_allocator_still_unhooks():
    before, functions = cupy.cuda.get_allocator(), (cupy.cuda.set_allocator, cupy.cuda.using_allocator)
    installation = devmem.install()
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        installation.close()
        inside = cupy.empty(100, np.uint8)
    after = cupy.empty(100, np.uint8)
    assert external() == 0 and inside.size == after.size == 100 and cupy.cuda.get_allocator() == before
    assert functions == (cupy.cuda.set_allocator, cupy.cuda.using_allocator)

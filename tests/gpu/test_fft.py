"""cuFFT's plans keep work areas, which `trim()` and `release_all()` must give back."""

import gc

import cupy
import numpy as np
import pytest

import devmem
from tests.gpu.hardware import ON_CUDA, needs_gpu

pytestmark = [*ON_CUDA, needs_gpu]

LENGTH = 100_003  # For a large prime, cuFFT needs a work area.


@pytest.mark.parametrize("empty", [devmem.trim, devmem.release_all])
@pytest.mark.parametrize("on_devmems_pool", [False, True])
def test_plans_and_their_work_areas_are_given_back(on_devmems_pool, empty):
    gc.collect()
    devmem.trim()
    plans, cupys_pool = cupy.fft.config.get_plan_cache(), cupy.get_default_memory_pool()
    before = cupys_pool.total_bytes(), devmem.snapshot().reserved_bytes
    host = np.random.default_rng(0).random(LENGTH).astype(np.complex128)
    allocator = devmem.context().pool.allocator if on_devmems_pool else cupys_pool.malloc
    with devmem.to_device(host) as buf, cupy.cuda.using_allocator(allocator):
        assert np.allclose(cupy.fft.fft(buf.array).get(), np.fft.fft(host))
    assert plans.get_curr_size() > 0
    empty()
    assert plans.get_curr_size() == 0
    assert (cupys_pool.total_bytes(), devmem.snapshot().reserved_bytes) == before

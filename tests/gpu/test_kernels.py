"""Kernels compute the right values in devmem's memory."""

import cupy
import numpy as np

import devmem
from tests.gpu.hardware import ON_CUDA, add, busy, needs_gpu
from tests.support import MiB

pytestmark = [*ON_CUDA, needs_gpu]


def test_a_kernel_on_a_view_changes_only_that_part():
    with devmem.zeros(1000, np.float32) as buf:
        add(buf[3:700], 2)
        assert buf.get().tolist() == [0] * 3 + [2] * 697 + [0] * 300


def test_arithmetic_and_cublas_work_through_the_pools_allocator():
    host = np.random.default_rng(0).random((128, 128))
    with devmem.to_device(host) as buf, cupy.cuda.using_allocator(devmem.context().pool.allocator):
        result = buf.array @ (buf.array * 2 + 1)
        assert devmem.snapshot().live_bytes >= 2 * host.nbytes
        assert np.allclose(result.get(), host @ (host * 2 + 1))


def test_a_kernel_that_is_still_queued_cannot_touch_the_next_owner_of_its_memory(rig):
    first, second = rig.queue(), rig.queue()
    with first:
        old = devmem.zeros(MiB, np.float32)
        add(old, 1)
    with busy(first):
        with first:
            add(old, 1)
            old.close()
        with second:
            new = devmem.zeros(MiB, np.float32)
    with new:
        assert not new.get().any()

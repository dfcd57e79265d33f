"""Graphs of real kernels over devmem's buffers."""

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

import devmem
from tests.gpu.hardware import ON_CUDA, add, needs_gpu
from tests.support import MiB

pytestmark = [*ON_CUDA, needs_gpu]


@pytest.mark.parametrize("mode", [runtime.streamCaptureModeGlobal, runtime.streamCaptureModeRelaxed])
def test_each_launch_computes_again_though_memory_was_freed_during_the_capture(rig, mode):
    with rig.queue() as stream, devmem.zeros(1000, np.float32) as total, devmem.alloc(1000, "f4") as copy:
        add(total, 1)  # The kernel is loaded before the capture.
        with cupy.cuda.using_allocator(devmem.context().pool.allocator):
            dies = cupy.empty(4 * MiB, np.uint8)
        stream.begin_capture(mode)
        try:
            add(total, 2)
            del dies
            copy.copy_from(total)
        finally:
            graph = stream.end_capture()
        for expected in (3, 5, 7):
            graph.launch(stream)
            assert (copy.get() == expected).all()

"""What a buffer costs the card, by the driver's own count."""

import cupy
import pytest

import devmem
from tests.gpu.hardware import ON_CUDA
from tests.support import MiB

pytestmark = ON_CUDA


def test_devmems_books_include_the_unused_ends_of_the_drivers_pages():
    devmem.alloc(1).close()
    devmem.trim()
    free = cupy.cuda.Device().mem_info[0]
    with devmem.scope():
        for _ in range(64):
            devmem.alloc(3 * MiB)
        taken = free - cupy.cuda.Device().mem_info[0]
        assert taken == pytest.approx(devmem.snapshot().reserved_bytes, abs=8 * MiB)

"""`install(pool=True)` gives the libraries' plain arrays devmem's pool."""

import numpy as np
import pytest

import devmem
from tests.support import KiB, MiB, held

pytestmark = pytest.mark.usefixtures("backend")


def test_plain_arrays_come_from_the_pool_until_the_handle_closes(rig):
    host = np.arange(KiB, dtype=np.int32)
    with devmem.sanitize(False), devmem.install():
        with devmem.install(pool=True):
            pooled = rig.upload(host)
            assert held() == (4 * KiB, 0) and devmem.snapshot().external_bytes == 0
        plain = rig.upload(host)
        assert held() == (4 * KiB, 0) and devmem.snapshot().external_bytes == plain.nbytes
    assert (pooled.get() == host).all()
    del pooled
    assert held() == (0, 0)


def test_the_current_pool_limits_them_with_the_librarys_own_error(rig):
    with devmem.install(pool=True), devmem.Pool(limit=3 * MiB):
        kept = rig.upload(np.ones(2 * MiB, np.uint8))
        with pytest.raises(rig.library_memory_error(), match="limit is in use"):
            rig.upload(np.ones(2 * MiB, np.uint8))
    assert kept.get().all()


def test_an_allocator_of_the_programs_own_stays(rig):
    if rig.name == "cuda":
        own = rig.cupy.cuda.MemoryPool().malloc
    else:
        import pyopencl.tools

        own = pyopencl.tools.ImmediateAllocator(devmem.context().queue)
    with devmem.sanitize(False), devmem.install(pool=True):
        array = rig.library_array(own, KiB)
        assert held() == (0, 0) and devmem.snapshot().external_bytes == array.nbytes

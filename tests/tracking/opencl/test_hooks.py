"""`install()` sees PyOpenCL's own allocations and changes none of them."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as tools
import pytest
from pyopencl.characterize import has_coarse_grain_buffer_svm

import devmem
from tests.support import here, run

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

RW = cl.mem_flags.READ_WRITE
FLOAT = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
MAKERS = {
    "Buffer": lambda q: cl.Buffer(q.context, RW, 1024),
    "hostbuf": lambda q: cl.Buffer(q.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(128)),
    "subclass": lambda q: type(cl.Buffer)("Mine", (cl.Buffer,), {})(q.context, RW, 1024),
    "array": lambda q: cl_array.empty(q, 128, float).base_data,
    "ImmediateAllocator": lambda q: tools.ImmediateAllocator(q)(1024),
    "DeferredAllocator": lambda q: tools.DeferredAllocator(q.context)(1024),
    "MemoryPool": lambda q: tools.MemoryPool(tools.ImmediateAllocator(q))(1024),
    "MemoryPool.allocate": lambda q: tools.MemoryPool(tools.ImmediateAllocator(q)).allocate(1024),
    "image": lambda q: cl.create_image(q.context, RW, FLOAT, (16, 16)),
    "SVMAllocation": lambda q: cl.SVMAllocation(q.context, 1024, 0, RW),
    "svm_empty": lambda q: cl.svm_empty(q.context, RW, 128, float).base,
    "SVMAllocator": lambda q: tools.SVMAllocator(q.context)(1024),
    "SVMPool": lambda q: tools.SVMPool(tools.SVMAllocator(q.context))(1024),
}


def external():
    return devmem.snapshot().external_bytes


@pytest.mark.parametrize("name", MAKERS)
def test_memory_is_seen_until_it_is_dropped_or_released(name):
    queue = devmem.context().queue
    if "svm" in name.lower() and not has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("this driver has no SVM")
    with devmem.install():
        memory = MAKERS[name](queue)
        now = devmem.snapshot()
        assert (now.external_bytes, now.live_bytes, now.reserved_bytes) == (1024, 0, 0)
        assert (now.sites[0].file, now.sites[0].live_bytes) == (__file__, 1024)
        assert "held by memory " in devmem.why()
        del memory
        assert external() == 0
        memory = MAKERS[name](queue)
        memory.release()
        assert external() == 0


def test_buffers_behave_as_before():
    context, real = devmem.context().handle, cl.Buffer
    earlier = cl.Buffer(context, RW, 8)
    with devmem.install():

        class Tagged(cl.Buffer):
            def __new__(cls, size):
                return cl.Buffer.__new__(cls)

            def __init__(self, size):
                super().__init__(context, RW, size)

        made, tagged = cl.Buffer(context, cl.mem_flags.READ_ONLY, 1001), Tagged(5)
        assert (type(made), made.size, made.flags) == (real, 1001, cl.mem_flags.READ_ONLY)
        assert all(isinstance(each, cl.Buffer | None) for each in (made, earlier, tagged))
        assert issubclass(Tagged, cl.Buffer) and Tagged.__bases__ == (real,) and not isinstance(made, Tagged)
        assert cl.Buffer.from_int_ptr(made.int_ptr) == made and external() == 1014
        part = made[:128]
        del made
        assert external() == 1014 and part.size == 128
        del part
        assert external() == 13


def test_devmems_own_memory_is_not_counted_twice():
    with devmem.install(), devmem.zeros(100, np.float32) as buf:
        result = buf.array + 1
        now = devmem.snapshot()
        assert (now.external_bytes, now.live_bytes, now.context_count) == (0, 2 * result.nbytes, 1)


def test_contexts_are_counted_once():
    with devmem.install():
        mine = cl.create_some_context(interactive=False)
        assert isinstance(mine, cl.Context) and devmem.snapshot().context_count == 1
        devmem.context(mine)
        assert devmem.snapshot().context_count == 1
        devmem.release_all()
        del mine
        assert devmem.snapshot().context_count == 0


def test_the_last_close_undoes_everything():
    def state():
        classes = [each for each in vars(cl._cl).values() if isinstance(each, type)]
        return [{name: id(value) for name, value in vars(owner).items()} for owner in (cl, *classes)]

    context, before = devmem.context().handle, state()
    first, second = devmem.install(), devmem.install()
    imported_meanwhile = cl.Buffer
    first.close()
    first.close()
    kept, line = cl.Buffer(context, RW, 64), here()
    assert line in str(devmem.snapshot())
    second.close()
    assert imported_meanwhile(context, RW, 64).size == kept.size
    assert state() == before and external() == 0


def test_a_library_is_hooked_when_it_is_imported():
    run("""
        import sys, warnings, devmem
        warnings.simplefilter("error", RuntimeWarning)
        finders = list(sys.meta_path)
        with devmem.install():
            assert "pyopencl" not in sys.modules
            from pyopencl import Buffer, create_some_context
            kept = Buffer(create_some_context(False), 1, 64)
            assert devmem.snapshot().external_bytes == 64
        assert all(finder in finders or "devmem" not in repr(finder) for finder in sys.meta_path)
    """)


@pytest.mark.parametrize("method", ["allocate", "__call__"])
def test_a_pools_later_requests_are_counted_like_its_first(method):
    with devmem.install():
        queue = devmem.context().queue
        request = getattr(tools.MemoryPool(tools.ImmediateAllocator(queue)), method)
        kept = [request(size) for size in (1000, 2000, np.int64(4000), 0)]
        [site] = devmem.snapshot().sites
        assert (site.file, devmem.snapshot().external_bytes) == (__file__, 7000)
        kept[1].release()
        assert devmem.snapshot().external_bytes == 5000
        with pytest.raises(cl.Error):
            request(1 << 50)
        del kept
        assert devmem.snapshot().external_bytes == 0

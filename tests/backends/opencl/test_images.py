"""Images over buffers that devmem serves."""

from contextlib import nullcontext

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem
from tests.support import eventually, held

pytestmark = [
    pytest.mark.only("opencl"),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

RW = cl.mem_flags.READ_WRITE
FLOAT = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
COUNT = 256
READ = """kernel void twice(read_only image1d_buffer_t image, global float *out) {
    out[get_global_id(0)] = 2 * read_imagef(image, (int)get_global_id(0)).x;
}"""


def by_descriptor(context, data):
    descriptor = cl.ImageDescriptor()
    descriptor.image_type, descriptor.shape = cl.mem_object_type.IMAGE1D_BUFFER, (COUNT,)
    descriptor.pitches, descriptor.buffer = (0, 0), data
    descriptor.num_mip_levels = descriptor.num_samples = 0
    return cl.Image(context, RW, FLOAT, desc=descriptor)


MAKERS = {
    "create_image": lambda context, data: cl.create_image(context, RW, FLOAT, (COUNT,), buffer=data),
    "by position": lambda context, data: cl.Image(context, RW, FLOAT, (COUNT,), None, None, False, data),
    "by descriptor": by_descriptor,
}


@pytest.fixture(params=MAKERS)
def image_over(request, backend):
    if devmem.context().queue.device.platform.name == "rusticl":
        pytest.skip("rusticl 22.3 fills an image over a buffer wrongly, also without devmem")
    return MAKERS[request.param]


def fill(queue, image, value, **options):
    return cl.enqueue_fill_image(queue, image, np.full(4, value, np.float32), (0,), (COUNT,), **options)


@pytest.mark.parametrize("flag", ["pool", "sanitize", "both"])
def test_an_image_and_its_array_see_each_others_writes(image_over, flag):
    queue, host = devmem.context().queue, np.arange(COUNT, dtype=np.float32)
    twice = cl.Program(queue.context, READ).build().twice
    with devmem.install(pool=flag != "sanitize"), devmem.sanitize() if flag != "pool" else nullcontext():
        before, array, after = [cl_array.to_device(queue, host) for _ in range(3)]
        image, out = image_over(queue.context, array.data), cl_array.empty_like(array)
        array += 1
        twice(queue, (COUNT,), None, image, out.data)
        assert (out.get() == 2 * (host + 1)).all()
        fill(queue, image, 7)
        assert (array.get() == 7).all()
        assert (before.get() == host).all() and (after.get() == host).all()


def test_an_image_over_a_view_covers_and_keeps_that_part(image_over):
    queue = devmem.context().queue
    with devmem.zeros((3, COUNT), np.float32) as buf:
        image = image_over(queue.context, buf[1].data)
        fill(queue, image, 1)
        assert buf.get().tolist() == [[0] * COUNT, [1] * COUNT, [0] * COUNT]
    assert held() == (0, 12 * COUNT)
    del image
    assert held() == (0, 0)


@pytest.mark.parametrize("is_released", [False, True])
def test_an_image_keeps_the_memory_under_it(image_over, is_released):
    queue = devmem.context().queue
    with devmem.install(pool=True):
        data = cl_array.empty(queue, COUNT, np.float32).data
        image = image_over(queue.context, data)
        if is_released:
            data.release()
        del data
        other = cl_array.zeros(queue, COUNT, np.float32)
        fill(queue, image, 1).wait()
        assert not other.get().any()
        del image, other
        assert sum(held()) == 0


def test_work_on_an_image_that_has_gone_reaches_no_other_memory(image_over):
    queue = devmem.context().queue
    with devmem.install(pool=True):
        side, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
        try:
            array = cl_array.empty(side, COUNT, np.float32)
            cl.enqueue_fill_buffer(side, array.data, np.float32(5), 0, array.nbytes, wait_for=[gate])
            late = fill(side, image_over(queue.context, array.data), 1)  # Making it must not wait.
            del array
            devmem.trim()
            others = [cl_array.to_device(queue, np.zeros(COUNT, np.float32)) for _ in range(4)]
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        late.wait()
        assert not any(each.get().any() for each in others)
        del others, late
        assert eventually(lambda: sum(held()) == 0)


def test_an_image_over_a_plain_buffer_adds_no_memory(image_over):
    context = devmem.context().handle
    with devmem.install():
        data = cl.Buffer(context, RW, 4 * COUNT)
        before = devmem.snapshot()
        image = image_over(context, data)
        assert image.width == COUNT and (devmem.snapshot() - before).external_bytes == 0

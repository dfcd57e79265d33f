"""An image over a buffer that devmem serves. Intel's runtime allows it, and PoCL does not."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

RW = cl.mem_flags.READ_WRITE
FLOAT = cl.ImageFormat(cl.channel_order.R, cl.channel_type.FLOAT)
MAKERS = {
    "create_image": lambda context, data: cl.create_image(context, RW, FLOAT, (256,), buffer=data),
    "by position": lambda context, data: cl.Image(context, RW, FLOAT, (256,), None, None, False, data),
}


@pytest.fixture(params=MAKERS)
def image_over(request):
    return MAKERS[request.param]


def allows_sub_buffers(context):
    whole = cl.Buffer(context, RW, 1024)
    try:
        MAKERS["create_image"](context, whole.get_sub_region(0, 1024))
    except cl.LogicError:
        return False
    return True


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_released", [False, True])
def test_an_image_keeps_the_memory_under_it(image_over, is_released):
    queue = devmem.context().queue
    if not allows_sub_buffers(queue.context):
        pytest.skip("this driver makes no image over a sub-buffer")
    with devmem.install(pool=True):
        data = cl_array.empty(queue, 256, np.float32).data
        image = image_over(queue.context, data)
        if is_released:
            data.release()
        del data
        other = cl_array.zeros(queue, 256, np.float32)
        cl.enqueue_fill_image(queue, image, np.ones(4, np.float32), (0,), (256,)).wait()
        assert not other.get().any()
        del image, other
        now = devmem.snapshot()
        assert now.live_bytes + now.retained_bytes == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_driver_that_refuses_the_image_is_explained(image_over):
    queue = devmem.context().queue
    if allows_sub_buffers(queue.context):
        pytest.skip("this driver makes images over sub-buffers")
    with devmem.install(pool=True):
        array = cl_array.to_device(queue, np.ones(256, np.float32))
        with pytest.raises(cl.LogicError, match=r"INVALID_MEM_OBJECT(?s:.*)sub-buffer.*ALLOC_HOST_PTR"):
            image_over(queue.context, array.data)
        assert (array.get() == 1).all()
        whole = cl.Buffer(queue.context, RW | cl.mem_flags.ALLOC_HOST_PTR, 1024)
        assert image_over(queue.context, whole).width == 256

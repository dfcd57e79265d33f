"""Both back ends in one process, and neither."""

import numpy as np
import pytest

import devmem
from tests.support import MiB, run

pytestmark = pytest.mark.both_backends


@pytest.mark.only("opencl")
def test_copy_from_crosses_back_ends(backend):
    host = np.random.default_rng(0).integers(256, size=70 * MiB, dtype=np.uint8)
    with devmem.scope():
        there, back = devmem.context("cuda").alloc(host.shape), devmem.alloc(host.shape)
        there.copy_from(devmem.to_device(host))
        back.copy_from(there)
        assert (back.get() == host).all()
        with pytest.raises(BufferError, match=r"get\(\)"):
            back.__dlpack__()


def test_the_default_is_cuda_then_opencl_then_advice():
    code = """
        import sys
        sys.modules.update(dict.fromkeys({}))
        import devmem
        try:
            print(devmem.alloc(1).context.backend)
        except devmem.NoDeviceError as error:
            print(error)
    """
    assert run(code.format([])).stdout == "cuda\n"
    assert run(code.format(["cupy"])).stdout == "opencl\n"
    advice = run(code.format(["cupy", "pyopencl"])).stdout
    assert "cupy is not installed" in advice and "pyopencl[pocl]" in advice

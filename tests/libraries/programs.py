"""Work done by libraries that know nothing of devmem. Prints a digest of each result of the one named."""

import hashlib
import sys

import numpy as np

rng = np.random.default_rng(0)
FRAMES = int(sys.argv[2]) if len(sys.argv) > 2 else 0  # For a long loop.


def reikna():
    from reikna import cluda
    from reikna.algorithms import Reduce, Transpose, predicate_sum
    from reikna.fft import FFT

    thread = cluda.ocl_api().Thread.create(interactive=False)
    host = (rng.standard_normal((60, 128)) + 1j * rng.standard_normal((60, 128))).astype(np.complex64)
    data = thread.to_device(host)
    for computation in (FFT(data), Transpose(data), Reduce(data, predicate_sum(host.dtype), axes=(1,))):
        compiled, output = computation.compile(thread), computation.parameter.output
        for _ in range(FRAMES or 3):
            result = thread.empty_like(output)
            compiled(result, data)
            yield result.get()


def silx():
    from silx.opencl.backprojection import Backprojection
    from silx.opencl.convolution import Convolution
    from silx.opencl.medfilt import MedianFilter2D
    from silx.opencl.statistics import Statistics

    image = rng.random((100, 120), np.float32)
    for _ in range(2):
        median, blur = (
            MedianFilter2D(image.shape, (5, 5)),
            Convolution(image.shape, np.float32([1, 2, 3, 2, 1])),
        )
        statistics, projection = Statistics(template=image), Backprojection(image.shape)
        for _ in range(FRAMES // 2 or 1):
            yield median.medfilt2d(image)
            yield blur(image)
            yield np.array(statistics(image), np.float64)
            yield projection.backprojection(image)


def pyfai():
    import pyFAI

    geometry = pyFAI.load({"detector": "Pilatus100k", "distance": 0.1, "wavelength": 1e-10})
    for _ in range(FRAMES or 3):
        image = rng.poisson(100, geometry.detector.shape).astype(np.int32)
        for method in [("bbox", "csr", "opencl"), ("no", "lut", "opencl")]:
            result = geometry.integrate1d(image, 200, method=method, error_model="poisson")
            assert result.method.impl == "OpenCL"
            yield from (result.intensity, result.sigma)


if __name__ == "__main__":
    for result in globals()[sys.argv[1]]():
        assert result.any()
        print(hashlib.sha256(np.ascontiguousarray(result)).hexdigest())

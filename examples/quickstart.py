"""A kernel in a `with`, a loop with a leak that report() names, and release_all()."""

import numpy as np

import devmem

OPENCL = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"
CUDA = 'extern "C" __global__ void twice(float *x) { x[blockIdx.x * blockDim.x + threadIdx.x] *= 2; }'


def double(host):
    with devmem.alloc(host.shape, np.float32) as buf:  # Returned at the end of the block.
        buf.set(host)
        if buf.context.backend == "cuda":
            import cupy

            cupy.RawKernel(CUDA, "twice")((buf.size // 256,), (256,), (buf.data,))
        else:
            import pyopencl

            pyopencl.Program(buf.context.handle, OPENCL).build().twice(buf.queue, buf.shape, None, buf.data)
        return buf.get()


host = np.arange(1 << 20, dtype=np.float32)
doubled = double(host)
assert np.array_equal(doubled, 2 * host)
print(f"Doubled {host.size:,} numbers on {devmem.context().device}", flush=True)

history = []
for step in range(40):
    with devmem.zeros(1 << 20, np.float32):  # Returned in every step.
        history.append(devmem.zeros(1 << 18, np.float32))  # The leak.
    devmem.report(f"step {step}", interval=None if step % 13 == 0 else 60)

print(devmem.why())
print("Still open at teardown:", devmem.release_all())
print("Afterwards:", devmem.snapshot())

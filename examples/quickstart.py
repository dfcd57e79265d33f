"""The three everyday uses: a kernel in a `with`, debug mode, and report() in a loop."""

import numpy as np

import devmem

OPENCL = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"
CUDA = 'extern "C" __global__ void twice(float *x) { x[blockIdx.x * blockDim.x + threadIdx.x] *= 2; }'


def twice(buf):
    if buf.context.backend == "cuda":
        import cupy

        cupy.RawKernel(CUDA, "twice")((buf.size // 256,), (256,), (buf.data,))
    else:
        import pyopencl

        pyopencl.Program(buf.context.handle, OPENCL).build().twice(buf.queue, buf.shape, None, buf.data)


host = np.arange(1 << 20, dtype=np.float32)

print("1. A buffer is freed at the end of its `with`.", flush=True)
with devmem.alloc(host.shape, host.dtype) as buf:
    buf.set(host)
    twice(buf)
    assert np.array_equal(buf.get(), 2 * host)
    print(f"A kernel doubled {buf.size:,} numbers on {buf.context.device.name}.")
print(f"After the block, {devmem.snapshot().live_bytes} bytes are in use.")

print("\n2. Debug mode names a buffer that nobody closed.", flush=True)
with devmem.debug():
    devmem.alloc(1 << 20, label="forgotten")

print("\n3. report() names the line that grows.", flush=True)
history = []
for step in range(4):
    history.append(devmem.zeros(1 << 20, np.float32))
    devmem.report(f"step {step}")
devmem.close(history)

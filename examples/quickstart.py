"""The three everyday uses: a kernel in a `with`, debug mode, and report() in a loop."""

import numpy as np
from portable import build

import devmem

twice = build("twice", "KERNEL void twice(GLOBAL float *x) { x[INDEX] *= 2; }")
host = np.arange(1 << 20, dtype=np.float32)

print("1. A buffer is freed at the end of its `with`.", flush=True)
with devmem.alloc(host.shape, host.dtype) as buf:
    buf.set(host)
    twice(buf.size, buf.data)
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

"""Conjugate gradients: a PyOpenCL program ported to devmem. Comments mark what changed."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import devmem

SOURCE = """
__kernel void matvec(int n, __global const float *a, __global const float *x, __global float *y) {
    int row = get_global_id(0);
    float sum = 0;
    for (int col = 0; col < n; col++) sum += a[row * n + col] * x[col];
    y[row] = sum;
}
"""
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
matvec = cl.Program(context, SOURCE).build().matvec


@devmem.scoped  # New: closes every buffer but the one returned. Replaces a.release().
def solve(matrix, rhs, tolerance=1e-5):
    n = len(rhs)
    a = devmem.to_device(matrix)  # Was cl.Buffer(context, flags, hostbuf=matrix).
    solution = devmem.zeros(n, np.float32)  # Was cla.zeros(queue, ...).
    x = solution.array  # New: the array to compute with.
    r = devmem.to_device(rhs).array  # Was cla.to_device(queue, rhs).
    p = r.copy()
    ap = cla.empty_like(p)
    rr = start = cla.dot(r, r).get()
    for _ in range(n):
        matvec(queue, (n,), None, np.int32(n), a.data, p.data, ap.data)  # Was a, now a.data.
        alpha = rr / cla.dot(p, ap).get()
        x += alpha * p
        r -= alpha * ap
        rr, previous = cla.dot(r, r).get(), rr
        if rr <= tolerance**2 * start:
            break
        p = r + (rr / previous) * p
    return solution  # Was x. The caller now owns the buffer.


rng = np.random.default_rng(0)
m = rng.standard_normal((256, 256), np.float32)
matrix = m @ m.T + 256 * np.eye(256, dtype=np.float32)
rhs = rng.standard_normal(256, np.float32)

with solve(matrix, rhs) as solution:  # New: own the result.
    assert np.allclose(solution.get(), np.linalg.solve(matrix, rhs), atol=1e-6)

print("Solved. Left on the device:", devmem.snapshot())

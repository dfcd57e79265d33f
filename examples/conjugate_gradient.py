"""A conjugate-gradient solver ported from plain PyOpenCL. The comments mark all that changed."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

import devmem

SOURCE = """
kernel void apply(global const float *x, global float *y, int n) {
    int i = get_global_id(0);
    y[i] = 2.1f * x[i] - (i > 0 ? x[i - 1] : 0) - (i < n - 1 ? x[i + 1] : 0);
}"""

queue = cl.CommandQueue(cl.create_some_context(interactive=False))
apply = cl.Program(queue.context, SOURCE).build().apply


@devmem.scoped  # New: closes the two buffers, also when the solver raises.
def solve(host, tolerance=1e-5):
    b = devmem.to_device(host)  # Was cl_array.to_device(queue, host).
    product = devmem.alloc(b.shape, b.dtype)  # Was cl_array.empty_like(b).
    r = p = b.array  # Results of arithmetic on it come from the pool too.
    ap, x = product.array, 0 * r
    rr = start = cl_array.dot(r, r).get()
    for _ in range(b.size):
        apply(queue, b.shape, None, p.data, ap.data, np.int32(b.size))
        alpha = rr / cl_array.dot(p, ap).get()
        x, r = x + alpha * p, r - alpha * ap
        rr, previous = cl_array.dot(r, r).get(), rr
        if rr <= tolerance**2 * start:
            return x.get()
        p = r + (rr / previous) * p
    raise ArithmeticError("the solver did not converge")


n = 500
matrix = 2.1 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
with devmem.context(queue), devmem.no_leaks():  # New: allocate in this program's own context.
    for rhs in np.random.default_rng(0).random((5, n), np.float32):
        assert np.allclose(solve(rhs), np.linalg.solve(matrix, rhs), rtol=1e-3)

print(f"5 systems solved with {devmem.snapshot().driver_allocs} driver allocation")

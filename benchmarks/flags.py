"""What the sanitizer costs and what `--pool` gains. They need kernels that compute, so OpenCL runs them."""

import operator

import numpy as np

import devmem
from tests.untrack import forget_the_checks

from .timing import compare

MiB = 1 << 20


def under_the_sanitizer(peer):
    """The loop of examples/conjugate_gradient.py, with a tridiagonal matrix for a million unknowns."""
    if not hasattr(peer, "cl"):
        return
    source = """kernel void matvec(int n, global const float *x, global float *y) {
        int i = get_global_id(0);
        y[i] = 2.1f * x[i] - (i ? x[i - 1] : 0) - (i + 1 < n ? x[i + 1] : 0);
    }"""
    matvec = peer.cl.Program(peer.queue.context, source).build().matvec
    rhs = np.random.default_rng(0).standard_normal(1_000_000, np.float32)

    @devmem.scoped
    def solve():
        x, r = devmem.zeros(rhs.size, np.float32).array, devmem.to_device(rhs).array
        p, ap = r.copy(), peer.cl.array.empty_like(r)
        rr = peer.dot(r, r).get()
        for _ in range(30):
            matvec(peer.queue, rhs.shape, None, np.int32(rhs.size), p.data, ap.data)
            alpha = rr / peer.dot(p, ap).get()
            x += alpha * p
            r -= alpha * ap
            rr, previous = peer.dot(r, r).get(), rr
            p = r + (rr / previous) * p

    def sanitized():
        with devmem.sanitize():
            solve()
        forget_the_checks()

    times = compare(sanitized, solve, number=1, repeat=7, finish=peer.finish)
    yield "conjugate gradient on a million unknowns, sanitized", "not sanitized", *times


def under_the_pool_flag(peer):
    if not hasattr(peer, "cl"):
        return

    def loop(allocator=None, add=operator.add):
        x = peer.cl.array.zeros(peer.queue, 8 * MiB, np.float32, allocator=allocator)
        for _ in range(20):
            x = add(x, 1)
        peer.finish()

    def in_place():
        loop(add=operator.iadd)

    def pooled():
        with devmem.install(pool=True):
            loop()

    work = "x = x + 1 on 32 MiB, with --pool"
    yield work, "plain PyOpenCL", *compare(pooled, loop, number=1, repeat=7)
    yield work, peer.pool_name, *compare(pooled, lambda: loop(peer.pool), number=1, repeat=7)
    # A loop that makes no temporaries shows the most that any pool could save.
    yield "x += 1 on 32 MiB, without devmem", "x = x + 1", *compare(in_place, loop, number=1, repeat=7)


BENCHMARKS = (under_the_sanitizer, under_the_pool_flag)

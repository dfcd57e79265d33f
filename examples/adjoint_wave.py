"""The gradient of a wave's misfit, which needs every forward step again, in reverse.

The snapshots take ten times the pool's limit, so the pool keeps most of them on the host.
"""

import numpy as np
from portable import build

import devmem

SIDE, STEPS = 128, 160
CELLS = SIDE * SIDE
LIMIT = STEPS * CELLS * 4 // 10
LAPLACE = f"""
#define AT(field, dy, dx) field[((i / {SIDE} + (dy)) & {SIDE - 1}) * {SIDE} + ((i + (dx)) & {SIDE - 1})]
#define LAPLACE(f) (AT(f, -1, 0) + AT(f, 1, 0) + AT(f, 0, -1) + AT(f, 0, 1) - 4 * f[i])
"""
leap = build(
    "leap",
    LAPLACE
    + """
KERNEL void leap(GLOBAL const float *speed, GLOBAL const float *before, GLOBAL const float *now,
                 GLOBAL float *after) {
    int i = INDEX;
    after[i] = 2 * now[i] - before[i] + speed[i] * LAPLACE(now);
}""",
)
correlate = build(
    "correlate",
    LAPLACE
    + """
KERNEL void correlate(GLOBAL const float *speed, GLOBAL const float *adjoint, GLOBAL const float *snapshot,
                      GLOBAL float *gradient) {
    int i = INDEX;
    gradient[i] += adjoint[i] / speed[i] * LAPLACE(snapshot);
}""",
)


def step(speed, before, now):
    after = devmem.alloc(now.shape, now.dtype)
    leap(CELLS, speed.data, before.data, now.data, after.data)
    return after


def gradient_of(speed_on_host, start):
    """Of half the sum of squares of the last field, with respect to the squared speed in each cell."""
    with devmem.Pool(limit=LIMIT, spill=True):
        speed = devmem.to_device(speed_on_host)
        history = [devmem.to_device(start), devmem.to_device(start)]
        for _ in range(STEPS):
            history.append(step(speed, history[-2], history[-1]))
        devmem.report("forward")

        # Scaled by the speed, the adjoint field obeys the same equation, backwards in time.
        now = devmem.to_device(speed_on_host * history[-1].get())
        later, gradient = [devmem.zeros(start.shape, start.dtype) for _ in range(2)]
        for snapshot in reversed(history[1:-1]):
            correlate(CELLS, speed.data, now.data, snapshot.data, gradient.data)  # The snapshot comes back.
            with snapshot, later:
                later, now = now, step(speed, later, now)
        return gradient.get()


def gradient_with_numpy(speed, start):
    def laplace(field):
        return sum(np.roll(field, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * field

    history = [start, start]
    for _ in range(STEPS):
        history.append(2 * history[-1] - history[-2] + speed * laplace(history[-1]))
    later, now, gradient = 0, history[-1], 0
    for snapshot in reversed(history[1:-1]):
        gradient += now * laplace(snapshot)
        later, now = now, 2 * now - later + laplace(speed * now)
    return gradient


y, x = np.ogrid[:SIDE, :SIDE]
speed = (0.2 + 0.1 * (y > 80) + 0 * x).astype(np.float32)
bump = np.exp(-((y - 60) ** 2 + (x - 64) ** 2) / 20).astype(np.float32)
found, expected = gradient_of(speed, bump), gradient_with_numpy(speed.astype(float), bump.astype(float))

assert np.allclose(found, expected, atol=1e-3 * abs(expected).max())
peak = devmem.snapshot().peak_bytes
print(f"the gradient from {STEPS} snapshots matches NumPy, with a peak of {peak >> 10} KiB on the device")

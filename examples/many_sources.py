"""Diffusion from 225 source positions, with one context and flat memory."""

import itertools
from dataclasses import dataclass

import numpy as np
from portable import build

import devmem

SIDE, STEPS = 48, 20
diffuse = build(
    "diffuse",
    """KERNEL void diffuse(GLOBAL const float *u, GLOBAL const float *rate, GLOBAL float *next, int side) {
        int i = INDEX, row = i / side, column = i % side;
        if (row < 1 || row >= side - 1 || column < 1 || column >= side - 1) return;
        next[i] = u[i] + rate[i] * (u[i - 1] + u[i + 1] + u[i - side] + u[i + side] - 4 * u[i]);
    }""",
)


@dataclass
class Shot(devmem.Record):
    field: devmem.Buffer[np.float32]
    spare: devmem.Buffer[np.float32]
    medium: devmem.Borrowed[devmem.Buffer[np.float32]]

    def run(self):
        for _ in range(STEPS):
            diffuse(SIDE * SIDE, self.field.data, self.medium.data, self.spare.data, np.int32(SIDE))
            self.field, self.spare = self.spare, self.field
        return self.field.get()


def on_the_host(u, rate):
    for _ in range(STEPS):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += rate[1:-1, 1:-1] * (around - 4 * u[1:-1, 1:-1])
    return u


rate = np.random.default_rng(0).uniform(0.05, 0.2, (SIDE, SIDE)).astype(np.float32)
positions = itertools.product(range(2, SIDE - 1, 3), repeat=2)
with devmem.to_device(rate) as medium:
    for count, position in enumerate(devmem.watch(positions, max_growth=0), 1):  # noqa: B007
        source = np.zeros_like(rate)
        source[position] = 1
        with Shot(devmem.to_device(source), devmem.zeros(rate.shape, np.float32), medium) as shot:
            result = shot.run()
        assert np.allclose(result, on_the_host(source, rate), atol=1e-5)

end = devmem.snapshot()
print(f"{count} sources, {end.context_count} context, driver allocations: {end.driver_allocs}")

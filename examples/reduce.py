"""Nested ownership, as with F#'s `use`: a module, a reducer and its input are one line each."""

from dataclasses import dataclass

import numpy as np
from portable import build

import devmem

FAN_IN = 64
SOURCE = f"""
KERNEL void sums(GLOBAL const float *in, GLOBAL float *out, int count) {{
    int first = INDEX * {FAN_IN};
    if (first >= count) return;
    float sum = 0;
    for (int i = first; i < count && i < first + {FAN_IN}; i++) sum += in[i];
    out[INDEX] = sum;
}}"""


class ReduceModule(devmem.Record):
    """Holds the compiled kernel, and a pool for all that it allocates."""

    pool: devmem.Owned[devmem.Pool]

    def __init__(self):
        self.launch = build("sums", SOURCE)
        self.pool = devmem.Pool()

    def reducer(self, max_items):
        scratch = [self.pool.alloc(-(-max_items // FAN_IN), np.float32) for _ in range(2)]
        return Reducer(self, max_items, scratch)


@dataclass
class Reducer(devmem.Record):
    module: devmem.Borrowed[ReduceModule]
    max_items: int
    scratch: list[devmem.Buffer[np.float32]]

    def sum(self, values):
        if not 0 < values.size <= self.max_items:
            raise ValueError(f"this reducer takes 1 to {self.max_items} items, not {values.size}")
        count, (into, spare) = values.size, self.scratch
        while count > 1:
            groups = -(-count // FAN_IN)
            self.module.launch(groups, values.data, into.data, np.int32(count))
            count, values, into, spare = groups, into, spare, into
        return values[0].get()


@devmem.scoped
def device_sum(host):
    module = devmem.use(ReduceModule())
    reducer = devmem.use(module.reducer(max_items=1 << 20))
    values = module.pool.to_device(host)
    return reducer.sum(values)


host = np.random.default_rng(0).random(1_000_000, np.float32)
total = device_sum(host)

assert np.isclose(total, host.sum(dtype=np.float64), rtol=1e-5)
print(f"sum = {total}, with {devmem.snapshot().reserved_bytes} bytes left on the device")

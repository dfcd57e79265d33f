"""A kernel whose bounds test is off by one writes past its buffer. The sanitizer says where."""

import numpy as np
from portable import build

import devmem

SOURCE = """
KERNEL void ramp(int n, GLOBAL float *x) {
    int i = INDEX;
    if (i %s n) x[i] = i;
}
"""


def ramp(comparison):
    kernel = build("ramp", SOURCE % comparison)
    with devmem.alloc(1000, np.float32) as x:
        kernel(1024, np.int32(x.size), x.data)  # Launch sizes are usually rounded up like this.
        return x.get()


with devmem.sanitize():
    try:
        ramp("<=")
    except devmem.CorruptionError as error:
        print(f"With `i <= n`: {error}")
    print(f"With `i < n`: the last value is {ramp('<')[-1]}.")

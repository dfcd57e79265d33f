"""Smooth a 16 MiB volume on a device that may hold 1 MiB, in slabs that overlap."""

import tempfile
from pathlib import Path

import numpy as np
from portable import build

import devmem

DEPTH, SIDE = 256, 128
PLANE = SIDE * SIDE
SOURCE = f"""
// The mean of each cell and its six neighbours. The cells on the surface stay as they are.
KERNEL void smooth(GLOBAL const float *field, GLOBAL float *result, int depth) {{
    int i = INDEX, z = i / {PLANE}, y = i / {SIDE} % {SIDE}, x = i % {SIDE};
    if (z >= depth) return;
    result[i] = field[i];
    if (z == 0 || z == depth - 1 || y == 0 || y == {SIDE - 1} || x == 0 || x == {SIDE - 1}) return;
    result[i] += field[i - {PLANE}] + field[i + {PLANE}] + field[i - {SIDE}] + field[i + {SIDE}];
    result[i] = (result[i] + field[i - 1] + field[i + 1]) / 7;
}}"""
launch = build("smooth", SOURCE)


def smooth(slab):
    """It treats a slab as it would the whole volume. Where that is wrong, the planes are overlap."""
    result = devmem.alloc(slab.shape, slab.dtype)
    launch(slab.size, slab.data, result.data, np.int32(len(slab)))
    return result


def smooth_with_numpy(field):
    result, inside = field.copy(), (slice(1, -1),) * 3
    around = sum(np.roll(field, shift, axis) for axis in range(3) for shift in (1, -1))
    result[inside] = ((field + around) / 7)[inside]
    return result


volume = np.random.default_rng(0).random((DEPTH, SIDE, SIDE), np.float32)
with tempfile.TemporaryDirectory() as folder, devmem.Pool(limit="1MiB"):
    np.save(Path(folder, "volume.npy"), volume)
    smoothed = devmem.map_batches(smooth, Path(folder, "volume.npy"), Path(folder, "smoothed.npy"), overlap=1)
    assert np.allclose(smoothed, smooth_with_numpy(volume), atol=1e-6)
    del smoothed  # It maps a file in the folder.

peak = devmem.snapshot().peak_bytes
print(f"smoothed {volume.nbytes >> 20} MiB with a peak of {peak >> 10} KiB on the device")

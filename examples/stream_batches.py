"""Stream a 64 MiB file through a pool that may hold 8 MiB."""

import tempfile
from pathlib import Path

import numpy as np

import devmem

data = np.random.default_rng(0).random((16_384, 1024), np.float32)
total = np.zeros(1024)

with tempfile.TemporaryDirectory() as folder, devmem.Pool(limit="8MiB"):
    path = Path(folder, "data.npy")
    np.save(path, data)
    for batch in devmem.batches(path, rows=1000):
        # A kernel would take batch.data or batch.array here, while the next rows are being read.
        total += batch.get().sum(axis=0, dtype=np.float64)

np.testing.assert_allclose(total, data.sum(axis=0, dtype=np.float64))
print(
    f"streamed {data.nbytes >> 20} MiB with a peak of {devmem.snapshot().peak_bytes >> 10} KiB on the device"
)

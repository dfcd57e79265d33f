"""Give several workers the same training data without a copy for each."""

import numpy as np

import devmem


def column_means(rows):
    with devmem.to_device(rows) as buffer:
        return buffer.get().mean(axis=0)


data = np.random.default_rng(0).random((8000, 1000))

with devmem.share(data) as shared, devmem.Workers(2) as workers:
    # Each slice travels as a reference of a few hundred bytes.
    means = list(workers.map(column_means, np.split(shared, 4)))

np.testing.assert_allclose(np.mean(means, axis=0), data.mean(axis=0))
print(f"2 workers read {data.nbytes >> 20} MiB from one copy")

"""Limit the device memory of each Dask worker, and see all of it in one report."""

import numpy as np
from distributed import Client, LocalCluster, get_worker

import devmem
import devmem.dask


def project(vector):
    worker = get_worker()
    if not hasattr(worker, "weights"):  # Kept between tasks. The plugin closes it with the worker.
        worker.weights = devmem.to_device(np.tri(512), label="weights")
    return worker.weights.get() @ vector


if __name__ == "__main__":
    vectors = np.random.default_rng(0).random((8, 512))
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(devmem.dask.Plugin(limit="64MiB"))
        results = client.gather(client.map(project, list(vectors)))
        print(devmem.dask.snapshot(client))

    np.testing.assert_allclose(results, vectors.cumsum(axis=1))

"""The Dask plugin, on real clusters bound to loopback."""

import asyncio
import os
import sys

import pytest
from distributed import Client, LocalCluster

import devmem
import devmem.dask
from tests.support import MiB, run

pytestmark = pytest.mark.timeout(120)

LOOPBACK = {
    "n_workers": 2,
    "threads_per_worker": 1,
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def keep(nbytes):
    vars(sys).setdefault("kept", []).append(devmem.alloc(nbytes, label="kept"))


def keep_from_the_library(nbytes):
    if devmem.context().backend == "cuda":
        import cupy

        sys.kept.append(cupy.empty(nbytes, "u1"))
    else:
        import pyopencl.array

        sys.kept.append(pyopencl.array.empty(devmem.context().queue, nbytes, "u1"))


def on_each(client, function, *args):
    return [client.submit(function, *args, workers=[name], pure=False) for name in client.nthreads()]


def test_a_cluster_is_limited_tracked_merged_and_released(backend):
    with LocalCluster(**LOOPBACK) as cluster, Client(cluster) as client:
        # One worker has its device open before the plugin comes, and one does not.
        client.run(lambda: devmem.context().backend, workers=list(client.nthreads())[:1])
        client.register_plugin(devmem.dask.Plugin("32 MiB"))
        assert devmem.dask.snapshot(client).context_count == 1

        for future in on_each(client, keep, 33 * MiB):
            assert isinstance(future.exception(), devmem.OutOfMemoryError)
            assert "32.0 MiB limit" in str(future.exception())
        client.gather(on_each(client, keep, 3 * MiB))
        client.gather(on_each(client, keep_from_the_library, 1 * MiB))
        merged = devmem.dask.snapshot(client)
        assert (merged.live_bytes, merged.external_bytes, merged.context_count) == (6 * MiB, 2 * MiB, 2)
        assert [(site.file, site.function, site.live_count) for site in merged.sites] == [
            (__file__, "keep", 2),
            (__file__, "keep_from_the_library", 2),
        ]

        client.unregister_worker_plugin("devmem")
        assert list(client.run(lambda: sys.kept[0].closed).values()) == [True, True]
        assert devmem.dask.snapshot(client).reserved_bytes == 0
        client.gather(on_each(client, keep, 33 * MiB))


@pytest.mark.only("opencl")
def test_workers_in_one_process_are_counted_once_and_the_last_releases(backend):
    async def main():
        options = {**LOOPBACK, "processes": False, "protocol": "tcp", "asynchronous": True}
        async with LocalCluster(**options) as cluster, Client(cluster, asynchronous=True) as client:
            await client.register_plugin(devmem.dask.Plugin("50%"))
            buffer = devmem.alloc(MiB)
            assert buffer.context.pool.limit == buffer.context.device.total_bytes // 2
            assert (await devmem.dask.snapshot(client)).live_bytes == MiB
            await cluster.workers[0].close()
            assert not buffer.closed
        assert buffer.closed and "DEVMEM_LIMIT" not in os.environ

    asyncio.run(main())


def test_a_bad_limit_is_refused_on_the_client():
    with pytest.raises(devmem.InvalidSizeError, match="plenty"):
        devmem.dask.Plugin("plenty")


def test_without_dask_the_error_says_what_to_install():
    run("""
        import sys, pytest
        sys.modules["distributed"] = None
        with pytest.raises(ImportError, match="dask extra"):
            import devmem.dask
    """)

"""What is particular to CuPy. Tests that need the stand-in's controls or a real GPU say so."""

import gc
import importlib.util
import os
import threading
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import devmem
from devmem._backends import meters
from tests import standin
from tests.marks import on_standin
from tests.support import GiB, KiB, MiB, held, here, run

pytestmark = [pytest.mark.only("cuda"), pytest.mark.usefixtures("backend")]
on_gpu = pytest.mark.skipif(standin.loaded(), reason="needs kernels to compute")
two_devices = pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < 2, reason="needs a second GPU")

TWICE = 'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'


@on_standin
def test_transfers_launch_no_kernel_and_raw_kernels_take_data():
    before = standin.counters().launches
    with devmem.zeros(3, np.float32) as a, devmem.alloc(3, np.float32) as b:
        a.fill(1.5)
        b.copy_from(a)
        assert b.get().tolist() == [1.5] * 3 and standin.counters().launches == before
        cupy.RawKernel(TWICE, "twice")((1,), (3,), (b.data,))
    assert standin.counters().launches == before + 1


@on_gpu
def test_kernels_compute_on_data_and_array():
    with devmem.to_device([1, 2, 3], np.float32) as buf:
        cupy.RawKernel(TWICE, "twice")((1,), (3,), (buf.data,))
        assert (buf.array + 1).get().tolist() == [3, 5, 7] and cupy.add(buf, buf).get().tolist() == [4, 8, 12]


@on_gpu
def test_trim_empties_the_fft_plan_cache():
    cupy.fft.fft(cupy.ones(4096))
    devmem.trim()
    assert cupy.fft.config.get_plan_cache().get_curr_size() == 0


@pytest.mark.parametrize(
    "take", [lambda b: b.array[1:], cupy.from_dlpack, cupy.asarray, lambda b: b.__dlpack__()]
)
def test_what_outlives_a_buffer_keeps_its_data_through_release_all(rig, take):
    before = rig.driver_bytes()
    buf, line = devmem.to_device(np.full(8 * MiB, 7, np.uint8)), here()
    taken = take(buf)
    buf.close()
    devmem.release_all()
    with devmem.zeros(8 * MiB, np.uint8):
        assert not isinstance(taken, cupy.ndarray) or (taken.get() == 7).all()
    devmem.trim()
    assert held() == (0, 8 * MiB) and line in str(devmem.snapshot())
    del taken
    assert devmem.snapshot().reserved_bytes == 0 and rig.driver_bytes() - before < 4 * MiB


def test_only_the_array_has_the_cuda_array_interface():
    with devmem.alloc(4) as buf:
        assert not hasattr(buf, "__cuda_array_interface__") and buf.__dlpack_device__() == (2, 0)
        assert buf.array.__cuda_array_interface__["data"][0] == buf.data.ptr


@on_standin
def test_allocating_filling_and_closing_never_block_the_host(rig):
    before = standin.counters().syncs
    with devmem.zeros(MiB, np.float32) as buf, devmem.alloc(MiB, np.float32) as other:
        buf.fill(1.5)
        buf.used_on(rig.queue())
        other.copy_from(buf)
    assert standin.counters().syncs == before


@pytest.mark.parametrize("current_at", ["data", "close"])
def test_the_current_stream_counts_as_used(rig, current_at):
    own, other = rig.queue(), rig.queue()
    with own:
        buf = devmem.alloc(KiB)
        with other if current_at == "data" else own:
            release = rig.write_late(other, buf.data, 0xEE, KiB)
        with other if current_at == "close" else own:
            buf.close()
        with devmem.to_device(np.ones(KiB, np.uint8)) as new:
            release()
            other.synchronize()
            assert new.queue is own and (new.get() == 1).all()


def test_a_per_thread_streams_buffer_may_close_in_another_thread(rig):
    with cupy.cuda.Stream.ptds as own:
        buf = devmem.alloc(KiB)
        release = rig.write_late(own, buf.data, 0xEE, KiB)
    thread = threading.Thread(target=buf.close)
    thread.start()
    thread.join()
    with rig.queue(), devmem.to_device(np.ones(KiB, np.uint8)) as new:
        release()
        own.synchronize()
        assert (new.get() == 1).all()


@two_devices
def test_set_allocator_covers_every_device_before_and_after_release_all():
    previous, from_cupy = cupy.cuda.get_allocator(), cupy.get_default_memory_pool().total_bytes()
    cupy.cuda.set_allocator(devmem.context().pool.allocator)
    try:
        for _ in range(2):
            for index in (0, 1):
                with cupy.cuda.Device(index):
                    array, line = cupy.asarray(np.arange(4)), here()
                    (site,) = devmem.snapshot().devices[f"cuda:{index}"].sites
                    assert line in str(site) and site.live_bytes == 32
                    assert cupy.cuda.runtime.pointerGetAttributes(array.data.ptr).device == index
                    assert array.get().tolist() == [0, 1, 2, 3] and cupy.empty(0).size == 0
                    del array
            devmem.release_all()
    finally:
        cupy.cuda.set_allocator(previous)
    assert cupy.get_default_memory_pool().total_bytes() <= from_cupy


@two_devices
def test_plain_cuda_follows_cupy_and_calls_leave_its_state_alone():
    with cupy.cuda.Device(1):
        far = devmem.to_device([1.5, 2.5])
        assert far.context is devmem.context("cuda") is devmem.context("cuda:1")
    with cupy.cuda.Stream() as stream, devmem.alloc(2, float) as near:
        calls = [
            lambda: near.copy_from(far), lambda: far.fill(0.5), far.get, lambda: far.array,
            far.context.synchronize, far.close, devmem.trim, devmem.snapshot,
        ]  # fmt: skip
        for call in calls:
            call()
            assert cupy.cuda.Device().id == 0 and cupy.cuda.get_current_stream() is stream
        assert near.get().tolist() == [1.5, 2.5]
        with devmem.context("cuda:1"):
            assert cupy.cuda.Device().id == 1
        assert cupy.cuda.Device().id == 0


@pytest.mark.parametrize(
    ("visible", "advice"),
    [
        (None, "Set CUDA_VISIBLE_DEVICES=1 and"),
        ("2, 3", "Set CUDA_VISIBLE_DEVICES=3 and"),
        ("GPU-8a,GPU-7f", "Set CUDA_VISIBLE_DEVICES=GPU-7f and"),
        ("5", "CUDA_VISIBLE_DEVICES='5' has no cuda:1"),
    ],
)
def test_an_index_in_the_environment_points_to_cuda_visible_devices(monkeypatch, visible, advice):
    monkeypatch.setenv("DEVMEM_DEVICE", "cuda:1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(devmem.NoDeviceError, match=advice):
        devmem.alloc(1)


@on_standin
def test_a_program_on_the_second_card_never_gets_a_context_on_the_first():
    run("""
        import threading, cupy, devmem
        from tests import standin
        cupy.cuda.Device(1).use()
        buf, array = devmem.to_device([1.5, 2.5]), cupy.empty(1000, "u1")
        buf.used_on(cupy.cuda.Stream())
        context, results = devmem.context(), []

        def elsewhere():
            results.append(devmem.snapshot().library_bytes)
            with context, devmem.zeros(2, float) as other:
                other.copy_from(buf)
                results.append(other.get().tolist())
            buf.close()
            devmem.release_all()

        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert results == [1024, [1.5, 2.5]] and standin.contexts() == [1], (results, standin.contexts())
    """)


def test_segments_are_whole_pages_unless_a_limit_would_count_the_rest():
    with devmem.alloc(3 * MiB), devmem.alloc(MiB - 512):
        now = devmem.snapshot()
        assert now.reserved_bytes == 4 * MiB
    devmem.trim()
    with devmem.Pool(limit=9 * MiB), devmem.scope():
        buffers = [devmem.alloc(3 * MiB) for _ in range(3)]
        assert devmem.snapshot().reserved_bytes == sum(each.nbytes for each in buffers)


def test_trim_and_release_all_empty_the_plan_cache_without_cufft():
    class Plan:  # What the cache asks of a plan.
        gpus, work_area = None, None

    cache = cupy.fft.config.get_plan_cache()
    for empty in (devmem.trim, devmem.release_all):
        plan = Plan()
        plan.work_area = cupy.cuda.alloc(4 * MiB)
        cache["key",] = plan
        del plan
        empty()
        assert cache.get_curr_size() == 0 and cupy.get_default_memory_pool().total_bytes() == 0


def test_trim_frees_plans_without_running_the_collector():
    def full_collections():
        return gc.get_stats()[-1]["collections"]

    devmem.alloc(100).close()
    cache, freed = cupy.fft.config.get_plan_cache(), []
    for key in range(3):
        # A plan of nvmath's keeps its memory until the cache calls this hook.
        hook = {"_cupy_fft_cache_cleanup": lambda key=key: freed.append(key)}
        cache[key,] = SimpleNamespace(gpus=None, work_area=None, **hook)
    gc.collect()  # So that none falls due by itself.
    before = full_collections()
    devmem.trim()
    assert full_collections() == before and cache.get_curr_size() == 0
    assert sorted(freed) == ([0, 1, 2] if importlib.util.find_spec("cupy.fft._fft_nvmath") else [])


def test_a_rocm_build_is_refused(monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    with pytest.raises(devmem.NoDeviceError, match=r"^cuda: this CuPy is built for ROCm.*OpenCL"):
        devmem.alloc(1)
    assert all(each.id.startswith("opencl") for each in devmem.devices())


def test_trim_empties_cupys_own_pools():
    cupy.empty(4 * MiB, np.uint8)
    cupy.cuda.alloc_pinned_memory(MiB)
    assert devmem.trim() == 4 * MiB
    assert cupy.get_default_memory_pool().total_bytes() == 0
    assert cupy.get_default_pinned_memory_pool().n_free_blocks() == 0


@on_standin
def test_a_full_driver_empties_cupys_cache_before_giving_up():
    devmem.context()
    standin.set_capacity(standin.counters().used[0] + 64 * MiB)
    try:
        cupy.empty(48 * MiB, np.uint8)
        with devmem.alloc(48 * MiB), pytest.raises(devmem.OutOfMemoryError, match="the driver is full"):
            devmem.alloc(48 * MiB)
    finally:
        standin.set_capacity(8 * GiB)


@on_standin
def test_cupy_gets_what_devmem_only_caches():
    allocator = cupy.cuda.get_allocator()
    devmem.context()
    standin.set_capacity(standin.counters().used[0] + 256 * MiB)
    try:
        with devmem.to_device(np.full(40 * MiB, 3, np.uint8)) as buf:
            devmem.alloc(200 * MiB).close()
            gc.collect()
            assert devmem.snapshot().cached_bytes == 200 * MiB
            assert buf.array.copy().nbytes == 40 * MiB and devmem.snapshot().cached_bytes == 0
            assert (buf.get() == 3).all()
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(220 * MiB, np.uint8)
        assert cupy.cuda.get_allocator() == allocator
    finally:
        standin.set_capacity(8 * GiB)


@on_standin
def test_after_a_sticky_error_the_users_exception_comes_through():
    run("""
        import cupy, devmem, pytest
        from tests import standin
        with pytest.raises(KeyError), devmem.context("cuda:1"), devmem.Pool(), devmem.scope():
            with devmem.zeros(8, "u1") as buf:
                buf.used_on(cupy.cuda.Stream())
                other = devmem.alloc(2**20)
                standin.set_sticky(700)
                raise KeyError
        assert devmem.release_all().live_bytes == 0
        standin.set_sticky(0)
    """)


def test_untracked_bytes_are_nvmls_figure_less_what_is_known(monkeypatch):
    processes = [SimpleNamespace(pid=os.getpid() + 1, usedGpuMemory=GiB)]
    nvml = SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId=str, nvmlDeviceGetComputeRunningProcesses=lambda _: processes
    )
    monkeypatch.setattr(meters, "_nvml", lambda: nvml)
    cupy.empty(4 * MiB, np.uint8)
    with devmem.alloc(16 * MiB):
        assert devmem.snapshot().devices["cuda:0"].untracked_bytes is None
        processes.append(SimpleNamespace(pid=os.getpid(), usedGpuMemory=100 * MiB))
        assert devmem.snapshot().devices["cuda:0"].untracked_bytes == 80 * MiB
        processes[1].usedGpuMemory = None
        assert devmem.snapshot().devices["cuda:0"].untracked_bytes is None

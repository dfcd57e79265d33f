"""The stand-in follows CUDA's rules, as seen through the real CuPy."""

import ctypes
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cupy.cuda import Device, Stream, runtime
from cupy.cuda.runtime import CUDARuntimeError

from tests import standin
from tests.standin.probes import SIZE, allocate, held, in_a_new_thread, peek, pinned, run_python
from tests.support import MiB

INVALID_DEVICE, ILLEGAL_ADDRESS = 101, 700


def occupied(device):
    free, total = Device(device).mem_info
    return total - free


@pytest.mark.parametrize("device", [0, 1])
def test_arrays_round_trip_without_kernels(device):
    launches = standin.counters().launches
    host = np.arange(100)
    with Device(device):
        array = cupy.asarray(host)
        assert (cupy.from_dlpack(array).get() == host).all()
        array.set(host * 2)
        assert (array.get() == host * 2).all()
        assert not cupy.zeros(100).get().any()
    assert standin.counters().launches == launches


def test_new_memory_is_not_zero():
    assert peek(cupy.cuda.MemoryPointer(cupy.cuda.Memory(SIZE), 0)) != 0


def test_devices_describe_themselves():
    assert Device(0).pci_bus_id != Device(1).pci_bus_id
    assert runtime.getDeviceProperties(1)["totalGlobalMem"] == Device(1).mem_info[1]


def test_each_device_has_its_own_cap():
    before = standin.counters()
    standin.set_capacity(max(occupied(0), occupied(1)) + 4 * MiB)
    pages, rest = divmod(Device(0).mem_info[0], 2 * MiB)
    sizes = [size for size in (pages * 2 * MiB, rest // 2, rest - rest // 2) if size]
    everything = list(map(cupy.cuda.Memory, sizes))
    with pytest.raises(CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cupy.cuda.Memory(1)
    with Device(1):
        cupy.cuda.Memory(4096)
    del everything
    after = standin.counters()
    assert after.used == before.used
    assert after.allocations - before.allocations == after.frees - before.frees == len(sizes) + 1


@pytest.mark.parametrize(("size", "taken"), [(MiB, MiB), (MiB + 1, 2 * MiB), (4 * MiB, 4 * MiB)])
def test_a_large_allocation_takes_whole_pages(size, taken):
    before, used = occupied(0), standin.counters().used[0]
    standin.set_capacity(before + taken - 1)
    with pytest.raises(CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cupy.cuda.Memory(size)
    standin.set_capacity(before + taken + 1)
    memory = cupy.cuda.Memory(size)
    assert (runtime.memGetInfo()[0], standin.counters().used[0]) == (1, used + size)
    del memory
    assert occupied(0) == before


def test_a_copy_past_the_end_fails():
    with pytest.raises(CUDARuntimeError, match="cudaErrorInvalidValue"):
        allocate().copy_from_device(allocate(size=2 * SIZE), SIZE + 1)


def test_a_pitched_copy_skips_the_gaps():
    source = cupy.asarray(np.arange(12, dtype=np.uint8))
    host = np.empty(6, np.uint8)
    runtime.memcpy2D(host.ctypes.data, 2, source.data.ptr, 4, 2, 3, runtime.memcpyDeviceToHost)
    assert host.tolist() == [0, 1, 4, 5, 8, 9]


def test_kernels_are_counted_and_queued_but_not_run():
    array = cupy.zeros(SIZE, np.uint8)
    raw = cupy.RawKernel('extern "C" __global__ void one(char *x) { x[threadIdx.x] = 1; }', "one")
    elementwise = cupy.ElementwiseKernel("", "uint8 x", "x = 1", "one")
    launches = standin.counters().launches
    with held() as stream:
        raw((1,), (SIZE,), (array,))
        elementwise(array)
        assert not stream.done
        assert not array.get().any()
    assert standin.counters().launches == launches + 2


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize(("wait", "expected"), [(False, 0), (True, 7)])
def test_a_reader_sees_a_held_write_only_if_it_waits(wait, expected, device):
    source, writer = allocate(), held()
    source.memset_async(7, SIZE, writer)
    with Device(device):
        target, reader = allocate(9), Stream(non_blocking=True)
    if wait:
        reader.wait_event(writer.record())
    target.copy_from_device_async(source, SIZE, reader)
    assert reader.done != wait
    reader.synchronize()
    assert peek(target) == expected


def test_a_wait_runs_the_other_stream_only_up_to_the_record_it_saw():
    memory, writer, reader = allocate(), held(), Stream(non_blocking=True)
    memory.memset_async(1, SIZE, writer)
    event = writer.record()
    reader.wait_event(event)
    memory.memset_async(2, SIZE, writer)
    writer.record(event)
    reader.synchronize()
    assert peek(memory) == 1
    assert not event.done


@pytest.mark.parametrize(
    ("wait", "syncs", "still_held"),
    [
        pytest.param(lambda stream: stream.synchronize(), 1, False, id="stream"),
        pytest.param(lambda stream: Device().synchronize(), 1, False, id="device"),
        pytest.param(lambda stream: standin.release(stream.ptr), 0, False, id="release"),
        pytest.param(lambda stream: stream.record().synchronize(), 1, True, id="event"),
        pytest.param(lambda stream: runtime.free(runtime.malloc(1)), 0, True, id="free"),
        pytest.param(lambda stream: runtime.freeHost(runtime.hostAlloc(1, 0)), 0, True, id="free-host"),
    ],
)
def test_held_work_runs_when_the_host_waits(wait, syncs, still_held):
    memory, stream = allocate(), held()
    memory.memset_async(1, SIZE, stream)
    before = standin.counters().syncs
    wait(stream)
    assert standin.counters().syncs == before + syncs
    assert peek(memory) == 1
    memory.memset_async(2, SIZE, stream)
    assert peek(memory) == (1 if still_held else 2)


@pytest.mark.parametrize("legacy_writes", [False, True])
@pytest.mark.parametrize("handle", [0, 1])
@pytest.mark.parametrize(
    ("make_other", "expected"),
    [
        pytest.param(Stream, 7, id="blocking"),
        pytest.param(lambda: Stream.ptds, 7, id="per-thread"),
        pytest.param(lambda: Stream(non_blocking=True), 0, id="non-blocking"),
    ],
)
def test_the_legacy_stream_orders_itself_with_blocking_streams(make_other, expected, handle, legacy_writes):
    source, target, other = allocate(), allocate(9), make_other()
    writer, reader = (handle, other.ptr) if legacy_writes else (other.ptr, handle)
    standin.hold(writer)
    runtime.memsetAsync(source.ptr, 7, SIZE, writer)
    runtime.memcpyAsync(target.ptr, source.ptr, SIZE, runtime.memcpyDefault, reader)
    runtime.streamSynchronize(reader)
    assert peek(target) == expected


def test_the_per_thread_stream_differs_by_thread_and_by_device():
    memory = allocate()
    memory.memset_async(1, SIZE, held(Stream.ptds))
    in_a_new_thread(Stream.ptds.synchronize)
    with Device(1):
        Stream.ptds.synchronize()
    assert peek(memory) == 0
    Stream.ptds.synchronize()
    assert peek(memory) == 1


@pytest.mark.parametrize(("is_pinned", "expected"), [(False, 1), (True, 2)])
def test_only_a_pinned_source_is_read_late(is_pinned, expected):
    host = pinned(1) if is_pinned else np.ones(SIZE, np.uint8)
    memory, stream = allocate(), held()
    memory.copy_from_host_async(host.ctypes.data, SIZE, stream)
    host[:] = 2
    assert peek(memory) == 0
    stream.synchronize()
    assert peek(memory) == expected


@pytest.mark.parametrize(("is_pinned", "expected"), [(False, 7), (True, 0)])
def test_a_copy_from_pageable_memory_waits_for_earlier_work(is_pinned, expected):
    host = pinned(1) if is_pinned else np.ones(SIZE, np.uint8)
    earlier, target, stream = allocate(), allocate(), held()
    earlier.memset_async(7, SIZE, stream)
    target.copy_from_host_async(host.ctypes.data, SIZE, stream)
    assert peek(earlier) == expected


@pytest.mark.parametrize(("is_pinned", "expected"), [(False, 7), (True, 1)])
def test_only_a_pinned_target_is_written_late(is_pinned, expected):
    host = pinned(1) if is_pinned else np.ones(SIZE, np.uint8)
    memory, stream = allocate(7), held()
    memory.copy_to_host_async(host.ctypes.data, SIZE, stream)
    assert (host == expected).all()
    stream.synchronize()
    assert (host == 7).all()


def test_an_event_cannot_be_recorded_on_another_devices_stream():
    event = cupy.cuda.Event()
    with Device(1), pytest.raises(CUDARuntimeError, match="cudaErrorInvalidResourceHandle"):
        event.record(Stream())


def test_work_outlives_its_destroyed_stream_and_event():
    memory, writer, reader = allocate(), held(), Stream(non_blocking=True)
    memory.memset_async(1, SIZE, writer)
    reader.wait_event(writer.record())
    del writer
    assert peek(memory) == 0
    reader.synchronize()
    assert peek(memory) == 1


@pytest.mark.parametrize("use", ["streamSynchronize(handle)", "eventRecord(runtime.eventCreate(), handle)"])
def test_using_a_destroyed_stream_is_fatal(use):
    result = run_python(f"""
        from cupy.cuda import runtime
        handle = runtime.streamCreate()
        runtime.streamDestroy(handle)
        runtime.{use}
    """)
    assert result.returncode == -signal.SIGABRT and "destroyed stream" in result.stderr


def test_host_functions_run_in_order_and_let_other_threads_in():
    stream, calls = held(), []

    def wait_for_a_thread(name):
        thread = threading.Thread(target=runtime.memGetInfo, daemon=True)
        thread.start()
        thread.join(10)
        calls.append((name, thread.is_alive()))

    stream.launch_host_func(wait_for_a_thread, "function")
    stream.add_callback(lambda stream, status, name: wait_for_a_thread(name), "callback")
    assert calls == []
    stream.synchronize()
    assert calls == [("function", False), ("callback", False)]


def test_threads_keep_their_own_bytes():
    def work(value):
        for _ in range(200):
            memory, stream = allocate(), held()
            memory.memset_async(value, SIZE, stream)
            stream.launch_host_func(id, None)
            stream.synchronize()
            assert peek(memory) == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def test_an_armed_fault_fires_once():
    memory = allocate()
    standin.fail_after(2, ILLEGAL_ADDRESS)
    runtime.memset(memory.ptr, 1, SIZE)
    runtime.setDevice(runtime.getDevice())
    assert standin.fault_pending()
    with pytest.raises(CUDARuntimeError, match="cudaErrorIllegalAddress"):
        runtime.memset(memory.ptr, 2, SIZE)
    assert not standin.fault_pending()
    assert peek(memory) == 1


def test_a_sticky_error_lasts_until_it_is_cleared():
    standin.set_sticky(ILLEGAL_ADDRESS)
    for call in (Stream.null.synchronize, allocate, runtime.streamCreate):
        with pytest.raises(CUDARuntimeError, match="cudaErrorIllegalAddress"):
            call()
    standin.set_sticky(0)
    assert peek(allocate(3)) == 3


def test_the_last_error_belongs_to_its_thread_and_is_reported_once():
    cuda = ctypes.CDLL("libcuda.so.1")  # CuPy would clear the error at once.
    assert cuda.cudaSetDevice(2) == INVALID_DEVICE
    assert cuda.cudaSetDevice(0) == 0
    assert in_a_new_thread(cuda.cudaPeekAtLastError) == 0
    assert cuda.cudaPeekAtLastError() == cuda.cudaGetLastError() == INVALID_DEVICE
    memory, stream = allocate(), held()
    memory.memset_async(1, SIZE, stream)
    assert not stream.done
    assert cuda.cudaGetLastError() == 0


def test_a_subprocess_loads_it_with_cupy_and_loses_it_in_a_fork():
    result = run_python("""
        import importlib.util, os, sys
        assert importlib.util.find_spec("cupy") and "tests.standin" not in sys.modules
        import cupy
        from tests import standin
        array = cupy.empty(512, "u1")
        assert standin.counters().used == (512, 0)
        if os.fork() == 0:
            try:
                cupy.cuda.runtime.malloc(1)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "cudaErrorInitializationError" in result.stdout, result.stderr


def test_misused_addresses_are_counted_or_fault():
    result = run_python("""
        import contextlib, ctypes
        from cupy.cuda import Device, Stream, runtime
        from tests import standin
        source = runtime.malloc(8)
        with Device(1):
            target, stream = runtime.malloc(8), Stream()
        standin.hold(stream.ptr)
        runtime.memcpyPeerAsync(target, 1, source, 0, 8, stream.ptr)
        for _ in range(2):
            with contextlib.suppress(runtime.CUDARuntimeError):
                runtime.free(source)
            print(standin.counters().bad_frees, flush=True)
        ctypes.string_at(target, 1)
    """)
    assert (result.stdout.split(), result.returncode) == (["1", "2"], -signal.SIGSEGV), result.stderr

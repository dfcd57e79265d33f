"""A pool that spills, beside a full card, CuPy's own arrays, streams and graphs."""

import cupy
import numpy as np
import pytest

import devmem
from devmem._core.host_memory import HostMemory
from devmem._core.pools import host_room
from tests import standin
from tests.core.pools.test_spilling import filled, is_spilled, push_out
from tests.marks import on_standin
from tests.support import MiB

pytestmark = pytest.mark.only("cuda")


@pytest.fixture
def pool(rig):
    with devmem.Pool(limit="4MiB", spill=True) as made:
        yield made


@on_standin
def test_without_a_limit_it_spills_when_the_card_is_full_and_after_cupys_cache_has_gone(small_card):
    cupy.empty(128 * MiB, np.uint8)
    with devmem.Pool(spill=True):
        history = [filled(byte, 32 * MiB) for byte in range(7)]
        assert devmem.snapshot().spilled_bytes == 0
        history += [filled(byte, 32 * MiB) for byte in range(7, 12)]
        assert 4 * 32 * MiB <= devmem.snapshot().spilled_bytes <= 5 * 32 * MiB
        assert [each.array[-1:].get()[0] for each in history] == list(range(12))


@on_standin
@pytest.mark.parametrize("asker", ["CuPy's pool", "another allocator", "another pool"])
def test_a_pool_that_has_filled_the_card_makes_room_for_others(small_card, asker):
    with devmem.Pool(spill=True):
        history = [filled(byte, 32 * MiB) for byte in range(9)]
        if asker == "another pool":
            devmem.context().pool.alloc(100 * MiB).close()
        else:
            with cupy.cuda.using_allocator(
                cupy.get_default_memory_pool().malloc if "CuPy" in asker else None
            ):
                assert cupy.empty(100 * MiB, np.uint8).size
        assert all((each.get() == byte).all() for byte, each in enumerate(history))


@on_standin
def test_another_pool_is_told_when_the_host_has_no_room_for_the_spill(small_card, monkeypatch):
    with devmem.Pool(spill=True):
        history = [devmem.alloc(32 * MiB) for _ in range(7)]
        monkeypatch.setattr(host_room, "host_memory", lambda: [HostMemory("the host", 1024 * MiB, MiB)])
        with pytest.raises(devmem.OutOfMemoryError, match=r"the host has only 1\.0 MiB"):
            devmem.context().pool.alloc(100 * MiB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(100 * MiB, np.uint8)
        assert not any(map(is_spilled, history))


def test_a_dlpack_consumer_brings_it_back_and_keeps_it(pool):
    buffer = filled(1)
    push_out(pool)
    consumer = cupy.from_dlpack(buffer)
    push_out(pool)
    assert not is_spilled(buffer) and (consumer.get() == 1).all()


def test_a_graph_keeps_its_buffers_on_the_device_and_a_capture_brings_none_back(pool):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        away = filled(1)
        push_out(pool)
        captured = filled(2)
        stream.begin_capture()
        captured.fill(3)
        with pytest.raises(devmem.DevmemError, match="cannot bring back the spilled buffer"):
            away.fill(3)
        graph = stream.end_capture()
        push_out(pool)
        graph.launch(stream)
        assert not is_spilled(captured) and (captured.get() == 3).all() and (away.get() == 1).all()


def test_a_buffer_whose_stream_is_capturing_is_passed_over(pool):
    stream = cupy.cuda.Stream(non_blocking=True)
    first, second = filled(1, queue=stream), filled(2)
    stream.begin_capture()
    pool.limit = MiB
    assert stream.end_capture() is not None
    assert (is_spilled(first), is_spilled(second)) == (False, True)


@on_standin
@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
def test_a_buffer_whose_stream_was_destroyed_goes_out_and_comes_back(pool):
    address = cupy.cuda.runtime.streamCreate()
    with cupy.cuda.ExternalStream(address):
        buffer = filled(1)
        standin.hold(address)
        buffer.fill(2)
    cupy.cuda.runtime.streamDestroy(address)
    push_out(pool)
    assert is_spilled(buffer) and (buffer.array.get() == 2).all()

"""Pinned host memory is pooled, owned and reported as device memory is."""

import io
import pickle

import numpy as np
import pytest

import devmem
from tests import standin
from tests.support import MiB, eventually, held, here

pytestmark = pytest.mark.usefixtures("backend")


def pinned_bytes():
    return devmem.snapshot().pinned_bytes


def test_it_is_an_array_that_set_and_get_take():
    with devmem.pinned((3, 2), np.float32, label="io") as host, devmem.context().pinned(0) as empty:
        assert (host.shape, host.dtype, host.nbytes, empty.array.shape) == ((3, 2), np.float32, 24, (0,))
        host.array[:] = 2.5
        with devmem.to_device(host) as buf:
            host.array[:] = 1
            assert (buf.get(out=host) == 2.5).all() and (host.array == 2.5).all()
            host.array[:] = 4
            buf.set(host)
            assert (buf.get() == 4).all()
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(host)
    assert host.closed and "closed HostBuffer 'io'" in repr(host)
    with pytest.raises(devmem.ReleasedError, match="'io'"):
        host.array  # noqa: B018


def test_it_is_pooled_and_stands_outside_the_devices_balance(backend):
    before = devmem.snapshot()
    with devmem.pinned(4 * MiB, label="io") as host:
        address, line = host.array.ctypes.data, here(-1)
        now = devmem.snapshot()
        assert (now.pinned_bytes, now.reserved_bytes, now.peak_bytes) == (4 * MiB, 0, before.peak_bytes)
        assert held() == (0, 0) and line in str(now.sites[0]) and "4.0 MiB pinned" in str(now)
        if backend == "cuda" and standin.loaded():
            assert standin.counters().pinned_bytes >= 4 * MiB
    with devmem.pinned(MiB) as again:
        assert again.array.ctypes.data == address and pinned_bytes() == 4 * MiB


@pytest.mark.parametrize("give_back", [devmem.trim, devmem.release_all])
def test_trim_and_release_all_give_it_back(rig, give_back):
    devmem.context()
    measure = (
        rig.driver_bytes
        if rig.name == "opencl"
        else lambda: standin.loaded() and standin.counters().pinned_bytes
    )
    before = measure()
    with devmem.pinned(64 * MiB) as host:
        host.array[:] = 1
    give_back()
    assert pinned_bytes() == 0 and eventually(lambda: measure() - before < 8 * MiB)


def test_an_array_keeps_the_memory_after_close_and_after_release_all():
    with devmem.pinned(MiB) as host:
        array = host.array[5:]
        array[:] = 3
    with devmem.pinned(MiB) as other:
        other.array[:] = 4
    devmem.release_all()
    assert (array == 3).all() and pinned_bytes() == MiB and "held by array" in devmem.why()
    del array
    assert pinned_bytes() == 0


def test_scopes_records_and_finalizers_own_it():
    with devmem.scope() as scope:
        closed, kept, by_array = devmem.pinned(1), scope.keep(devmem.pinned(1)), devmem.pinned(1)
        scope.keep(by_array.array)
        detached = devmem.pinned(1).detach()
    assert closed.closed and not kept.closed and not by_array.closed and not detached.closed
    devmem.close({"all": [kept, by_array, detached]})
    assert kept.closed and detached.closed
    before = devmem.snapshot()
    with pytest.raises(devmem.LeakError, match=here(1)), devmem.no_leaks(), pytest.warns(ResourceWarning):
        devmem.pinned(8)
    assert (devmem.snapshot() - before).leaked_count == 1


def test_a_line_that_keeps_pinning_is_named():
    output = io.StringIO()
    with devmem.scope():
        kept = []
        for _ in range(50):
            kept.append(devmem.pinned(1000))
            devmem.report(file=output)
    assert f"{here(-2)} in test_a_line_that_keeps_pinning_is_named keeps growing" in output.getvalue()


def test_getting_it_never_waits_for_a_held_queue_and_a_growing_size_stays_bounded(rig):
    queue = devmem.context().queue
    with devmem.zeros(8, np.uint8) as buf:
        release = rig.write_late(queue, buf.data, 5, 8)
        syncs = standin.counters().syncs if rig.name == "cuda" and standin.loaded() else None
        transfer = buf.get_async()
        for size in range(1, 33):
            devmem.pinned(size * MiB).close()
        assert pinned_bytes() <= 5 * 32 * MiB
        assert syncs is None or (standin.counters().syncs == syncs and not transfer.done)
        release()
        assert (transfer.wait() == 5).all()


def test_bad_sizes_get_the_usual_errors():
    with pytest.raises(devmem.InvalidSizeError):
        devmem.pinned(-1)
    with pytest.raises(devmem.OutOfMemoryError, match=r"256\.0 TiB on the host"):
        devmem.pinned(2**48)

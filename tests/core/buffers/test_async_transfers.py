"""Transfers that do not wait are ordered, and hold both their ends. Held queues show it by bytes."""

import gc
import threading

import numpy as np
import pytest

import devmem
from tests.support import KiB, MiB, eventually, held

N = 64 * KiB


@pytest.fixture(autouse=True)
def cached_memory(backend):
    """A GPU's driver may wait for the whole device when it is asked for memory, and so for a held queue."""
    if backend == "cuda":
        with devmem.scope():
            kept = [make(N) for make in (devmem.alloc, devmem.pinned) for _ in range(8)]
        assert all(each.closed for each in kept)


@pytest.fixture(params=["pinned", "pageable"])
def new_host(request, rig):
    """Gives a host end filled with a byte, and its array."""

    def make(byte):
        host = devmem.pinned(N) if request.param == "pinned" else np.empty(N, np.uint8)
        np.asarray(host)[:] = byte
        return host

    with devmem.scope():
        yield make


def hold(rig, queue):
    """Keep `queue` from running until the returned function is called."""
    with rig.current(queue), devmem.alloc(1, queue=queue) as blocker:
        return rig.write_late(queue, blocker.data, 0, 1, until_released=True)


def filled(byte, queue=None):
    return devmem.to_device(np.full(N, byte, np.uint8), queue=queue).detach()


@pytest.mark.parametrize("kind", ["own", "other", "unordered"])
def test_a_download_starts_after_the_work_queued_on_the_buffer(rig, new_host, kind):
    own, third = rig.queue(), rig.queue()
    queue = None if kind == "own" else rig.queue(unordered=kind == "unordered")
    with filled(0, own) as buf, rig.current(own):
        buf.used_on(third)
        release = rig.write_late(third, buf.data, 5, N, until_released=True)
        host = new_host(9)
        transfer = buf.get_async(out=host, queue=queue)
        assert not transfer.done
        release()
        assert (transfer.wait() == 5).all() and transfer.done and (np.asarray(host) == 5).all()


LATER = {
    "fill": lambda rig, buf: buf.fill(2),
    "a view's fill": lambda rig, buf: buf[:].fill(2),
    "data": lambda rig, buf: rig.write(buf.queue, buf.data, 2, N),
    "array": lambda rig, buf: rig.write(buf.queue, buf.array.data, 2, N),
    "set_async": lambda rig, buf: buf.set_async(np.full(N, 2, np.uint8), queue=rig.queue()),
    "used_on": lambda rig, buf: (
        handle := rig.handle,
        buf.used_on(q := rig.queue()),
        rig.write(q, handle, 2, N),
    ),
}


@pytest.mark.parametrize("later", LATER)
def test_later_work_on_the_buffer_runs_behind_a_download(rig, new_host, later):
    own, copier = rig.queue(), rig.queue()
    with filled(1, own) as buf, rig.current(own):
        rig.handle = buf.data
        release = hold(rig, copier)
        transfer = buf.get_async(out=new_host(9), queue=copier)
        LATER[later](rig, buf)
        threading.Timer(0.05, release).start()
        assert (transfer.wait() == 1).all() and (buf.get() == 2).all()
        del rig.handle


def test_a_read_runs_behind_an_upload(rig, new_host):
    copier = rig.queue()
    with filled(1, rig.queue()) as buf, filled(0, rig.queue()) as copy:
        release = hold(rig, copier)
        buf.set_async(new_host(7), queue=copier)
        copy.copy_from(buf)
        threading.Timer(0.05, release).start()
        assert (copy.get() == 7).all() and (buf.get() == 7).all()


def test_work_on_other_buffers_finishes_while_a_transfer_is_held(rig, new_host):
    own, copier = rig.queue(), rig.queue()
    with filled(1, own) as buf, filled(2, own) as other, rig.current(own):
        other.get_async(queue=copier).wait()  # Having used that queue must not tie it to the queue.
        release = hold(rig, copier)
        transfer = buf.get_async(out=new_host(0), queue=copier)
        buf.close()
        other.fill(3)
        assert (other.get() == 3).all() and not transfer.done
        release()
        assert (transfer.wait() == 1).all()


@pytest.mark.parametrize("upload", [False, True])
@pytest.mark.parametrize("dropped", [False, True])
def test_closing_both_ends_in_flight_gives_each_new_owner_its_own_bytes(rig, upload, dropped):
    own, copier = rig.queue(), rig.queue()
    with rig.current(own), devmem.scope():
        release = hold(rig, copier)
        with filled(1, own) as buf, devmem.pinned(N) as host:
            host.array[:] = 2
            transfer = buf.set_async(host, queue=copier) if upload else buf.get_async(out=host, queue=copier)
        transfer = None if dropped else transfer
        gc.collect()
        assert held() == (0, N)
        buffers, hosts = [filled(3, own) for _ in range(4)], [devmem.pinned(N) for _ in range(4)]
        for each in hosts:
            each.array[:] = 4
        release()
        rig.finish(copier)
        assert all((each.get() == 3).all() for each in buffers) and all(
            (each.array == 4).all() for each in hosts
        )
        assert dropped or (transfer.wait() == (2 if upload else 1)).all()
        devmem.close(buffers)
        assert eventually(lambda: held() == (0, 0))


def test_a_dropped_download_still_fills_its_array(rig, new_host):
    with filled(6) as buf:
        host = new_host(0)
        buf.get_async(out=host, queue=rig.queue())
        buf.context.synchronize()
        assert (np.asarray(host) == 6).all()


def test_a_full_pool_waits_for_a_transfer_that_holds_a_closed_buffer(rig):
    copier = rig.queue()
    release = hold(rig, copier)
    with devmem.Pool(limit=MiB):
        with devmem.to_device(np.ones(MiB, np.uint8)) as old:
            transfer = old.get_async(queue=copier)
        threading.Timer(0.1, release).start()
        with devmem.zeros(MiB, np.uint8) as new:
            assert not new.get().any() and transfer.wait().all()


def test_transfers_that_nobody_waits_for_do_not_pile_up(rig, new_host):
    with filled(1) as buf:
        host = new_host(0)
        for _ in range(300):
            buf.get_async(out=host)
            rig.finish(buf.queue)
        assert devmem.snapshot().pinned_bytes <= MiB


def test_release_all_finishes_a_transfer(rig):
    copier = rig.queue()
    release = hold(rig, copier)
    buf = filled(8)
    transfer = buf.get_async(queue=copier)
    threading.Timer(0.05, release).start()
    devmem.release_all()
    now = devmem.snapshot()
    assert (now.reserved_bytes, now.pinned_bytes) == (0, 0) and transfer.done and (transfer.wait() == 8).all()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda b: b.get_async(out=read_only(np.zeros(4, "i4"))), ValueError, "read-only"),
        (lambda b: b.get_async(out=np.zeros(8, "i4")[::2]), ValueError, "contiguous"),
        (lambda b: b.set_async(np.zeros(8, "i4")[::2]), ValueError, "contiguous"),
        (lambda b: b.set_async(np.zeros(5, "i4")), ValueError, r"shape \(4,\)"),
        (lambda b: b.set_async(np.zeros(4, ">i4")), ValueError, "int32"),
        (lambda b: b.get_async(out=devmem.pinned(4, "f4")), ValueError, "float32"),
        (lambda b: b.set_async([1, 2, 3, 4]), TypeError, "NumPy array or a HostBuffer"),
        (lambda b: b.get_async(queue="fast"), ValueError, "needs a"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(backend, misuse, error, words):
    with devmem.scope():
        buf = devmem.to_device(np.arange(4, dtype="i4"))
        with pytest.raises(error, match=words):
            misuse(buf)
        assert buf.get().tolist() == [0, 1, 2, 3]
        assert buf.set_async(read_only(np.ones(4, "i4"))).wait().all() and buf.get().all()

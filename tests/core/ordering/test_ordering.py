"""Reuse is ordered: memory reaches a new owner only behind the old one's work."""

import threading

import numpy as np
import pytest

import devmem
from tests.support import KiB, MiB


def late_write_then_close(rig, queue, nbytes, *, own=None):
    """Leave a write of 0xEE held back on `queue`, close the buffer, and return the write's release."""
    with rig.current(own or queue), devmem.alloc(nbytes, queue=own or queue) as old:
        if own is not None:
            old.used_on(queue)
        return rig.write_late(queue, old.data, 0xEE, nbytes)


def assert_intact(rig, new, release, *queues):
    new.set(np.ones(new.shape, np.uint8))
    release()
    for queue in queues:
        rig.finish(queue)
    assert (new.get() == 1).all()


@pytest.mark.parametrize("nbytes", [KiB, 4 * MiB])
def test_a_new_owner_on_another_queue_is_not_overwritten(rig, nbytes):
    first, second = rig.queue(), rig.queue()
    release = late_write_then_close(rig, first, nbytes)
    with devmem.alloc(nbytes, queue=second) as new:
        assert_intact(rig, new, release, first)


@pytest.mark.parametrize("nbytes", [KiB, 4 * MiB])
def test_a_new_owner_on_an_unordered_queue_is_not_overwritten(rig, nbytes):
    queue = rig.queue(unordered=True)
    release = late_write_then_close(rig, queue, nbytes)

    def newcomer():  # In another thread, where CUDA's per-thread stream is another stream.
        with devmem.alloc(nbytes, queue=queue) as new:
            new.set(np.ones(nbytes, np.uint8))
            written.set()
            assert done.wait(30)
            results.append((new.get() == 1).all())

    written, done, results = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=newcomer)
    thread.start()
    assert written.wait(30)
    release()
    rig.finish(queue)
    done.set()
    thread.join()
    assert results == [True]


def test_reuse_waits_for_a_queue_named_by_used_on(rig):
    own, other = rig.queue(), rig.queue()
    release = late_write_then_close(rig, other, MiB, own=own)
    with devmem.alloc(MiB, queue=own) as new:
        assert_intact(rig, new, release, other)


def test_reuse_waits_for_work_queued_through_a_retained_handle(rig):
    own, other = rig.queue(), rig.queue()
    with devmem.alloc(MiB, queue=own) as old:
        old.used_on(other)
        handle = old.data
    release = rig.write_late(other, handle, 0xEE, MiB)
    del handle
    with devmem.alloc(MiB, queue=own) as new:
        assert_intact(rig, new, release, other)


def test_used_on_puts_the_other_queue_behind_the_buffers(rig):
    own, other = rig.queue(), rig.queue()
    with devmem.to_device(np.zeros(KiB, np.uint8), queue=own) as buf:
        threading.Timer(0.1, rig.write_late(own, buf.data, 5, KiB)).start()
        buf.used_on(other)
        assert (rig.read(other, buf.data, KiB) == 5).all()


@pytest.mark.parametrize("unordered", [False, True])
def test_a_download_runs_behind_every_queue(rig, unordered):
    other = rig.queue(unordered)
    with devmem.to_device(np.zeros(KiB, np.uint8), queue=other if unordered else rig.queue()) as buf:
        buf.used_on(other)
        threading.Timer(0.1, rig.write_late(other, buf.data, 5, KiB)).start()
        assert (buf.get() == 5).all()


def test_a_copy_is_ordered_with_the_work_on_both_buffers(rig):
    first, second = rig.queue(), rig.queue()
    with devmem.zeros(KiB, np.uint8, queue=first) as source, devmem.alloc(KiB, queue=second) as target:
        release = rig.write_late(second, target.data, 1, KiB)
        rig.write(first, source.data, 2, KiB)
        target.copy_from(source)
        rig.write(first, source.data, 3, KiB)
        threading.Timer(0.1, release).start()
        assert (source.get() == 3).all() and (target.get() == 2).all()


@pytest.mark.exact_figures
def test_one_in_order_queue_reuses_at_once_and_close_does_not_wait(rig):
    queue = rig.queue()
    with rig.current(queue):
        with devmem.alloc(MiB, queue=queue) as old:
            place = rig.place(old.data)
            release = rig.write_late(queue, old.data, 0xEE, MiB)
        with devmem.alloc(MiB, queue=queue) as new:
            assert rig.place(new.data) == place
            new.fill(1)
            release()
            assert (new.get() == 1).all()


def test_a_full_pool_waits_for_a_pending_free(rig):
    first, second = rig.queue(), rig.queue()
    with devmem.Pool(limit="4MiB"):
        release = late_write_then_close(rig, first, 4 * MiB)
        timer = threading.Timer(0.2, release)
        timer.start()
        with devmem.alloc(4 * MiB, queue=second) as new:
            assert_intact(rig, new, timer.join, first)


@pytest.mark.exact_figures
def test_a_loop_that_runs_ahead_of_its_queues_stays_bounded_and_ordered(rig):
    own, other = rig.queue(), rig.queue()
    release = late_write_then_close(rig, other, 8 * MiB, own=own)
    for _ in range(40):
        with devmem.alloc(8 * MiB, queue=own) as buf:
            buf.used_on(other)
    assert devmem.snapshot().reserved_bytes <= 72 * MiB
    with devmem.scope():
        newcomers = [devmem.alloc(8 * MiB, queue=own) for _ in range(9)]
        for new in newcomers:
            new.fill(1)
        release()
        rig.finish(other)
        assert all((new.get() == 1).all() for new in newcomers)


@pytest.mark.exact_figures
def test_memory_moves_to_another_queue_once_its_own_has_caught_up(rig):
    before = devmem.snapshot()
    for _ in range(50):
        with devmem.zeros(MiB, np.uint8, queue=rig.queue()):
            pass
        devmem.context().synchronize()
    assert devmem.snapshot().reserved_bytes <= 4 * MiB
    assert (devmem.snapshot() - before).driver_allocs <= 10

"""devmem lets go of a queue once the program cannot reach it and its work is done, and not before."""

import threading
import weakref

import numpy as np
import pytest

import devmem
from tests.support import KiB, MiB, eventually


def alive(probes):
    return sum(probe() is not None for probe in probes)


def use_on_a_new_queue(rig, buf):
    queue = rig.watchable_queue()
    buf.used_on(queue)
    rig.read(queue, buf.data, 1)
    return weakref.ref(queue)


@pytest.mark.parametrize("then", ["get", "trim", "more queues"])
def test_a_buffer_does_not_keep_every_queue_it_was_used_on(rig, then):
    with devmem.zeros(KiB, np.uint8) as buf:
        probes = [use_on_a_new_queue(rig, buf) for _ in range(200)]
        act = {"get": buf.get, "trim": devmem.trim, "more queues": lambda: use_on_a_new_queue(rig, buf)}[then]
        assert alive(probes) <= 32
        # A driver may keep the queue of a buffer's last command, until the next one.
        kept_by_the_driver = then == "trim"

        def all_are_gone():
            act()
            return alive(probes) <= kept_by_the_driver

        assert eventually(all_are_gone)


def test_a_pool_does_not_keep_every_queue_it_served(rig):
    probes = []
    for _ in range(200):
        queue = rig.watchable_queue()
        with devmem.zeros(KiB, np.uint8, queue=queue) as buf:
            buf.get()
        probes.append(weakref.ref(queue))
    del queue
    assert alive(probes) <= 32
    devmem.trim()
    assert eventually(lambda: not alive(probes))


def test_a_queue_that_the_program_still_has_is_still_waited_for(rig):
    kept = rig.queue()
    with devmem.zeros(KiB, np.uint8, queue=rig.queue()) as buf:
        buf.used_on(kept)
        for _ in range(40):
            use_on_a_new_queue(rig, buf)
        buf.get(), devmem.trim()
        threading.Timer(0.1, rig.write_late(kept, buf.data, 5, KiB)).start()
        assert (buf.get() == 5).all()


def test_the_work_of_a_dropped_queue_still_holds_back_reuse(rig):
    own, dropped = rig.queue(), rig.queue()
    with rig.current(own), devmem.alloc(MiB, queue=own) as old:
        old.used_on(dropped)
        release = rig.write_late(dropped, old.data, 0xEE, MiB)
        del dropped
        for _ in range(3):
            old.used_on(rig.queue())
    with devmem.to_device(np.ones(MiB, np.uint8), queue=own) as new:
        release()
        devmem.context().synchronize()
        assert (new.get() == 1).all()

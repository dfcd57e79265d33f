"""Workloads for test_chaos.py. Each runs in a process of its own: `chaos.py NAME BACKEND SCALE`."""

import asyncio
import faulthandler
import gc
import io
import json
import logging
import os
import random
import signal
import sys
import time
import timeit
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import devmem
from devmem._core.ledger import ledger
from devmem._core.pools import spilling
from devmem._run.collect.recording import Recording
from tests import standin
from tests.rigs import RIGS
from tests.support import KiB, MiB, resident

SIZES = (0, 8, 512, 4 * KiB, 4 * KiB, 70 * KiB, 300 * KiB, MiB)


def step(rng, kept, queues, source=devmem):
    """One random act. Every buffer in `kept` is filled with its own byte."""
    act, byte = rng.randrange(11), rng.randrange(256)
    if act < 3 or not kept:
        buf = source.alloc(rng.choice(SIZES), queue=rng.choice(queues))
        buf.fill(byte)
        kept.append((buf, byte))
        if len(kept) < 6:
            return
    buf, byte = kept.pop(rng.randrange(len(kept)))
    back = buf.get()
    assert (back == byte).all(), "a buffer holds another's bytes"
    if act == 3:
        cycle = [buf, buf.data]
        cycle.append(cycle)
    elif act == 4:
        with devmem.scope(), buf:
            buf.used_on(queues[-1] or buf.queue)
            temporary = source.zeros(rng.choice(SIZES), np.uint8)
            assert not temporary.get().any() and temporary.array.size == temporary.size
    elif act == 5:
        array = buf.array
        del buf
        assert (array.get() == byte).all(), "an array holds another's bytes"
    elif act == 8:
        view = buf[len(buf) // 3 :]
        del buf
        view[1:].copy_from(view[:-1])
        assert (view.get() == byte).all(), "a view holds another's bytes"
    elif act == 9:
        with devmem.scope():
            host = devmem.use(devmem.pinned(buf.shape))
            transfer = devmem.use(buf).get_async(out=host, queue=rng.choice(queues))
        with devmem.pinned(buf.shape) as newcomer:
            newcomer.array[:] = 255 - byte
        assert (transfer.wait() == byte).all(), "a download holds another's bytes"
    elif act == 10:
        buf.set_async(np.full(buf.shape, 255 - byte, np.uint8), queue=rng.choice(queues))
        kept.append((buf, 255 - byte))
    elif act == 6 and byte < 32:
        devmem.trim()
    else:
        buf.close()
    now = devmem.snapshot()
    assert min(now.live_bytes, now.retained_bytes, now.cached_bytes, now.live_count) >= 0, now


def in_threads(work):
    sys.setswitchinterval(1e-5)
    gc.set_threshold(10, 2, 2)
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(8)))


def threads(rig, scale):
    queues, pool = [None, rig.queue(), rig.queue()], devmem.Pool(limit="96MiB")

    def work(seed):
        rng, kept = random.Random(seed), []
        for _ in range(400 * scale):
            step(rng, kept, queues, pool if seed % 2 else devmem)

    in_threads(work)


def spilling_threads(rig, scale):
    """Each thread's six buffers are spilled by the others, while it uses them and closes them."""
    queues, pool = [None, rig.queue(), rig.queue()], devmem.Pool(limit="6MiB", spill=True)
    shared = [pool.to_device(np.zeros((8, 32 * KiB), np.uint8)) for _ in range(4)]

    def work(seed):
        rng, kept, counts = random.Random(seed), [], [0] * len(shared)
        for _ in range(200 * scale):
            with suppress(devmem.OutOfMemoryError):  # The threads' handles may keep all of the limit.
                step(rng, kept, queues, pool)
                row = shared[index := rng.randrange(len(shared))][seed]
                assert (row.get() == counts[index]).all(), "a write was lost"
                row.fill((counts[index] + 1) % 256)
                counts[index] = (counts[index] + 1) % 256
            if rng.random() < 0.1:
                spilling.spill(pool._inner, pool.limit)

    in_threads(work)
    assert ledger.accounts[devmem.context().device.id].thrashed
    pool.close()


def spilling_interrupted(rig, scale):
    """Each use brings one buffer back and spills another. Only a buffer's first byte changes."""
    rng, queues = random.Random(0), [None, rig.queue()]

    def use():
        buf, byte = history[index := rng.randrange(len(history))], rng.randrange(256)
        back = buf.get()
        assert (back[1:] == index).all() and back[0] in possible[index], "a buffer lost its bytes"
        possible[index] = {back[0], byte}
        buf[:1].fill(byte)
        possible[index] = {byte}

    with devmem.Pool(limit="1MiB", spill=True):
        sizes = [4 * KiB, 70 * KiB, 300 * KiB, 300 * KiB] * 4
        history = [
            devmem.to_device(np.full(size, n, "u1"), queue=queues[n % 2]) for n, size in enumerate(sizes)
        ]
        possible = [{n} for n in range(len(history))]
        seconds = timeit.timeit(use, number=50) / 50
        interrupt_often(use, 1000 * scale, 3 * seconds)
        gc.collect()
        devmem.context().synchronize()
        assert devmem.available_bytes() == MiB, "an interrupt has left a buffer stuck on the device"
        assert ledger.accounts[devmem.context().device.id].thrashed


def spilling_handlers(rig, scale):
    with devmem.Pool(limit="3MiB", spill=True):
        handlers(rig, scale)


def releasing(rig, scale):
    finished = []

    def work(seed):
        rng, kept = random.Random(seed), []
        try:
            for _ in range(300 * scale if seed else 0):
                with suppress(devmem.ReleasedError):
                    step(rng, kept, [None])
        finally:
            finished.append(seed)
        while not seed and len(finished) < 8:
            devmem.release_all()
            time.sleep(0.002)

    in_threads(work)


def cancelled(rig, scale):
    @devmem.scoped
    async def task(byte):
        for _ in range(5):
            buf = devmem.to_device(np.full(4 * KiB, byte, np.uint8))
            async with asyncio.timeout(60):
                with devmem.scope(), devmem.Pool():
                    inner = devmem.alloc(KiB)
                    await asyncio.sleep(0)
            assert inner.closed and (buf.get() == byte).all()

    async def main():
        rng = random.Random(0)
        for _ in range(10 * scale):
            tasks = [asyncio.create_task(task(byte)) for byte in range(20)]
            for victim in rng.sample(tasks, 12):
                victim.cancel()
                await asyncio.sleep(0) if rng.random() < 0.4 else None
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                assert outcome is None or isinstance(outcome, asyncio.CancelledError), outcome

    asyncio.run(main())
    assert devmem.snapshot().leaked_count == 0


def interrupt_often(work, times, longest=4e-4):
    """Call `work` again and again, and interrupt it after up to `longest` seconds each time."""
    rng, fired = random.Random(0), []

    def interrupt(number, frame):
        fired.append(number)
        raise KeyboardInterrupt

    # A function of its own: Python 3.13.0 lets an interrupt at the end of a loop escape the `try` around it.
    def work_until_fired(count):
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, longest))
        while len(fired) == count:  # An interrupt that falls in a finalizer is swallowed there.
            work()

    devmem.trim()  # Builds CuPy's cache of FFT plans. CuPy 14.3 crashes if that one step is interrupted.
    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(20):
        work()
    while len(fired) < times:
        count = len(fired)
        try:
            work_until_fired(count)
        except KeyboardInterrupt:
            pass
        except Exception as error:  # NumPy and nanobind turn some interrupts into errors of their own.
            if len(fired) == count or isinstance(error, (AssertionError, devmem.DevmemError)):
                raise


def interrupted(rig, scale):
    rng, kept, queues = random.Random(0), [], [None, rig.queue(), rig.queue()]

    def work():
        step(rng, kept, queues)
        for _ in range(rng.choice((0, 30))):
            with devmem.alloc(4 * KiB):
                pass

    interrupt_often(work, 2000 * scale)


def handlers(rig, scale):
    """A signal handler that allocates, closes and reports, wherever the main program is."""
    rng, kept, theirs, queues = random.Random(0), [], [], [None, rig.queue()]
    calls = []

    def handler(number, frame):
        calls.append(number)
        theirs.append(devmem.to_device(np.full(512, len(calls) % 256, np.uint8)).detach())
        if len(theirs) > 3:
            with theirs.pop(0) as oldest:
                assert (oldest.get() == (len(calls) - 3) % 256).all()
        devmem.report(file=io.StringIO())
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-4, 8e-4) * (len(calls) < 1000 * scale))

    step(rng, kept, queues)
    signal.signal(signal.SIGALRM, handler)
    handler(0, None)
    while len(calls) < 1000 * scale:
        step(rng, kept, queues)
    devmem.close(theirs)


def flat(rig, scale):
    """Distinct labels and whole teardowns leave the process no larger."""

    def round_(first, labels, cycles):
        for n in range(first, first + labels):
            devmem.alloc(64, label=f"step {n}").close()
        for _ in range(cycles):
            buf = devmem.zeros(MiB, np.uint8)
            assert buf.array.get()[0] == 0
            devmem.release_all()
        return resident()

    before = round_(0, 10_000, 20)
    growth = round_(10_000, 100_000 * scale, 20 * scale) - before
    print("RSS growth:", growth)
    assert growth < 4 * MiB


def recorded(rig, scale):
    """What `devmem run` keeps does not grow with the number of allocations."""
    recording = Recording(json.dumps)
    recording.track()

    def round_(count):
        for n in range(count):
            devmem.alloc(64 + n % 999).close()
        return resident()

    before = round_(200_000)
    growth = round_(1_000_000 * scale) - before
    recording.stop()
    print("RSS growth:", growth)
    assert growth < 2 * MiB


def main(name, backend, scale):
    # The sanitizer waits for the driver at each close, which can take a millisecond.
    seconds = 400 if os.environ.get("DEVMEM_SANITIZE") else 100
    faulthandler.dump_traceback_later(seconds * scale, exit=True)
    logging.disable()
    warnings.simplefilter("ignore")
    unraisable = []
    sys.unraisablehook = lambda event: unraisable.append(repr(event.exc_value))
    rig = RIGS[backend]()
    devmem.context()
    gc.freeze()
    globals()[name](rig, scale)
    gc.collect()
    devmem.context().synchronize()
    devmem.trim()
    now = devmem.snapshot()
    assert (now.reserved_bytes, now.live_bytes, now.retained_bytes, now.live_count) == (0, 0, 0, 0), now
    assert now.pinned_bytes == now.spilled_bytes == 0, now
    assert not [text for text in unraisable if "KeyboardInterrupt" not in text and "'ptr'" not in text], (
        unraisable
    )
    if backend == "cuda" and standin.loaded():
        assert (standin.counters().used, standin.counters().bad_frees) == ((0, 0), 0), standin.counters()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

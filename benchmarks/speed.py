"""Each benchmark yields (work, peer, devmem's seconds, the peer's seconds)."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import devmem
from devmem._core.ledger import ledger
from devmem._diagnostics.recording import Recording

from .timing import compare, median_pair, timer

MiB = 1 << 20


def alloc_and_close(peer):
    names = {"devmem": devmem, "pool": peer.pool, "np": np, "q": devmem.context().queue}
    for arguments in ("4096", "(32, 32), np.float32", "4096, queue=q"):
        work = f"with devmem.alloc({arguments}): pass"
        yield work, peer.pool_name, *compare(work, peer.alloc_and_free, number=5000, repeat=201, names=names)


def _allocating_from(peer, allocator):
    """CuPy's results come from its current allocator; PyOpenCL's from their operand's."""
    return peer.cupy.cuda.using_allocator(allocator) if hasattr(peer, "cupy") else contextlib.nullcontext()


def empty_arrays(peer):
    def loop(allocator):
        empty = peer.cupy.empty
        with _allocating_from(peer, allocator):
            for _ in range(10_000):
                empty(1024)

    if hasattr(peer, "cupy"):
        ours = devmem.context().pool.allocator
        times = compare(lambda: loop(ours), lambda: loop(peer.allocate), number=1)
        yield "cupy.empty(1024) through pool.allocator", peer.pool_name, *[each / 10_000 for each in times]


def arithmetic(peer, x, y):
    for _ in range(100):
        x = (x + y) * 0.5 - y


def conjugate_gradient(peer, diagonal, b):
    x, r, p = b * 0, b, b
    rr = peer.dot(r, r)
    for _ in range(20):
        ap = diagonal * p
        alpha = rr / peer.dot(p, ap)
        x, r = x + alpha * p, r - alpha * ap
        rr, previous = peer.dot(r, r), rr
        p = r + (rr / previous) * p
    return x


LOOPS = {"small-array arithmetic": arithmetic, "conjugate gradient": conjugate_gradient}


def array_loops(peer):
    host = np.linspace(1, 50, 1024, dtype=np.float32)
    theirs = peer.array(host), peer.array(host)
    allocator = devmem.context().pool.allocator
    with devmem.to_device(host) as x, devmem.to_device(host) as y:
        for name, loop in LOOPS.items():

            def ours(loop=loop):
                with _allocating_from(peer, allocator):
                    loop(peer, x.array, y.array)

            times = compare(
                ours, lambda loop=loop: loop(peer, *theirs), number=1, repeat=201, finish=peer.finish
            )
            yield f"{name} on buf.array", peer.pool_name, *times


def under_devmem_run(peer):
    """The library's own loops, with and without what `devmem run` sets up around a script."""
    host = np.linspace(1, 50, 1024, dtype=np.float32)
    x, y = peer.array(host), peer.array(host)
    recording = Recording()
    observer, ledger.observer = ledger.observer, None

    def tracked(measure):
        with devmem.install():
            ledger.observer = observer
            try:
                return measure()
            finally:
                ledger.observer = None

    for name, loop in LOOPS.items():
        measure = timer(partial(loop, peer, x, y), 10, finish=peer.finish)
        yield f"{name} under devmem run", "untracked", *median_pair(partial(tracked, measure), measure, 61)
    recording.stop()


def transfers(peer):
    host = np.ones(256 * MiB, np.uint8)
    theirs = peer.array(host)
    with devmem.alloc(host.shape) as buf:
        times = compare(lambda: buf.set(host), lambda: theirs.set(host), number=1, finish=peer.finish)
        yield "set of 256 MiB", "the library's copy", *times
        times = compare(lambda: buf.get(out=host), lambda: peer.download(theirs, host), number=1)
        yield "get of 256 MiB", "the library's copy", *times


def many_live_buffers(peer):
    def with_live(count, measure):
        with devmem.Pool():
            live = [devmem.alloc(256) for _ in range(count)]
            seconds = min(measure(), measure())
            devmem.close(live)
        return seconds

    for work, measure in [
        ("alloc and close", timer(lambda: devmem.alloc(4096).close(), 20_000)),
        ("snapshot()", timer(devmem.snapshot, 300)),
    ]:
        times = median_pair(partial(with_live, 100_000, measure), partial(with_live, 100, measure), 5)
        yield f"{work} with 100,000 live buffers", "with 100", *times


def fresh_large_buffer(peer):
    def ours():
        with devmem.alloc(64 * MiB) as buf:
            buf.fill(1)
            peer.finish()

    yield (
        "a fresh 64 MiB buffer, filled",
        "no pool",
        *compare(ours, lambda: peer.touch_unpooled(64 * MiB), number=2),
    )


def varied_sizes(peer):
    rng = random.Random(0)
    steps = [(rng.randrange(64), int(2 ** rng.uniform(8, 20))) for _ in range(5000)]

    def loop(allocate):
        slots = [None] * 64
        for slot, nbytes in steps:
            slots[slot] = allocate(nbytes)

    with devmem.scope():
        times = compare(lambda: loop(devmem.alloc), lambda: loop(peer.allocate), number=1)
    yield "varied sizes, 256 B to 1 MiB, 64 live", peer.pool_name, *[each / len(steps) for each in times]


def eight_threads(peer):
    def ours(_):
        for _ in range(10_000):
            with devmem.alloc(4096):
                pass

    def theirs(_):
        for _ in range(10_000):
            peer.pool.allocate(4096) if hasattr(peer, "cl") else peer.pool.malloc(4096)

    with ThreadPoolExecutor(8) as threads:
        runs = [lambda work=work: list(threads.map(work, range(8))) for work in (ours, theirs)]
        times = compare(*runs, number=1, repeat=15)
    yield "alloc and close in 8 threads", peer.pool_name, *[each / 80_000 for each in times]


BENCHMARKS = (
    alloc_and_close,
    empty_arrays,
    array_loops,
    under_devmem_run,
    transfers,
    many_live_buffers,
    fresh_large_buffer,
    varied_sizes,
    eight_threads,
)

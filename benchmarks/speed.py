"""Each benchmark yields (work, peer, devmem's seconds, the peer's seconds)."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import devmem
from tests import standin

from .timing import compare, median_pair, seconds, timer
from .traces import fill_slots, varied_slots

MiB = 1 << 20


def alloc_and_close(peer):
    names = {"devmem": devmem, "pool": peer.pool, "np": np, "q": devmem.context().queue}
    for arguments in ("4096", "(32, 32), np.float32", "4096, queue=q"):
        work = f"with devmem.alloc({arguments}): pass"
        yield work, peer.pool_name, *compare(work, peer.alloc_and_free, number=5000, repeat=201, names=names)


def alloc_in_blocks(peer):
    """Run this after `alloc_and_close`: once a scope or pool is entered, each allocation looks for one."""
    names, work = {"devmem": devmem, "pool": peer.pool}, "with devmem.alloc(4096): pass"
    for name, block in (("a scope", devmem.scope), ("a pool's with", devmem.Pool)):
        with block():
            times = compare(work, peer.alloc_and_free, number=5000, repeat=201, names=names)
        yield f"alloc(4096) inside {name}", peer.pool_name, *times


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


def transfers(peer):
    host = np.ones(256 * MiB, np.uint8)
    theirs = peer.array(host)
    with devmem.alloc(host.shape) as buf:
        times = compare(lambda: buf.set(host), lambda: theirs.set(host), number=1, finish=peer.finish)
        yield "set of 256 MiB", "the library's copy", *times
        times = compare(lambda: buf.get(out=host), lambda: peer.download(theirs, host), number=1)
        yield "get of 256 MiB", "the library's copy", *times


def async_transfers(peer):
    theirs = peer.array(np.ones(64 * MiB, np.uint8))
    with devmem.zeros(64 * MiB, np.uint8) as buf, devmem.pinned(64 * MiB) as host:
        array = host.array
        array[:] = 1
        times = compare(
            lambda: buf.set_async(host).wait(), lambda: peer.upload_async(theirs, array), number=1
        )
        yield "set_async of 64 MiB, pinned", "the library's raw copy", *times
        times = compare(
            lambda: buf.get_async(out=host).wait(), lambda: peer.download_async(theirs, array), number=1
        )
        yield "get_async of 64 MiB, pinned", "the library's raw copy", *times


def views(peer):
    with devmem.alloc((64, 64), np.float32) as buf:
        names = {"buf": buf, "array": peer.array(np.ones((64, 64), np.float32)), "np": np}
        for work in ("buf[8:16]", "buf[8]", "buf.reshape((16, 256))", "buf.view(np.int16)"):
            yield work, "slicing the library's array", *compare(work, "array[8:16]", number=2000, names=names)


def many_live_buffers(peer):
    def with_live(count, measure):
        with devmem.Pool():
            live = [devmem.alloc(256) for _ in range(count)]
            fastest = min(measure(), measure())
            devmem.close(live)
        return fastest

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
    steps = varied_slots()
    with devmem.Pool(), devmem.scope():  # A pool of its own, as one that has held more keeps a larger cache.
        times = compare(
            lambda: fill_slots(steps, devmem.alloc), lambda: fill_slots(steps, peer.allocate), number=1
        )
    yield "varied sizes, 256 B to 1 MiB, 64 live", peer.pool_name, *[each / len(steps) for each in times]


def changing_queues(peer):
    """Free blocks cannot merge here, as every second block stays in use."""
    queues = [peer.new_queue(), peer.new_queue()]
    names = {"devmem": devmem, "first": queues[0], "second": queues[1]}
    work = "devmem.alloc(4096, queue=first).close(); devmem.alloc(4096, queue=second).close()"

    def with_free(count):
        with devmem.Pool():
            blocks = [devmem.alloc(256, queue=queues[0]) for _ in range(2 * count)]
            devmem.close(blocks[::2])
            measure = timer(work, 10_000, names)
            return min(measure(), measure()) / 2

    times = median_pair(partial(with_free, 50_000), partial(with_free, 5_000), 5)
    yield "alloc on another queue, with 50,000 free blocks", "with 5,000", *times


def keeping(peer):
    def per_buffer(count):
        with devmem.scope(), devmem.scope() as inner:
            buffers = [devmem.alloc(256) for _ in range(count)]
            start = time.perf_counter()
            for buf in buffers:
                inner.keep(buf)
            return (time.perf_counter() - start) / count

    times = median_pair(partial(per_buffer, 20_000), partial(per_buffer, 2_000), 7)
    yield "Scope.keep of one of 20,000 buffers", "of 2,000", *times


IMPORTS = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
import devmem
devmem.alloc, devmem.scope
print(time.perf_counter() - middle, middle - start)
"""


def importing(peer):
    """With bytecode cached, as it is in an installed package. The first run writes it."""
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        outputs = [subprocess.check_output([sys.executable, "-c", IMPORTS], env=env) for _ in range(12)]
    rounds = sorted(
        [tuple(map(float, each.split())) for each in outputs[1:]], key=lambda pair: pair[0] / pair[1]
    )
    yield "import devmem and its core, once NumPy is loaded", "import numpy", *rounds[len(rounds) // 2]


def starting(peer):
    library = (
        "import cupy; cupy.empty(1)"
        if hasattr(peer, "cupy")
        else "import pyopencl; pyopencl.Buffer(pyopencl.create_some_context(False), 1, 1)"
    )
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(library)
        paths = [os.environ.get("PYTHONPATH"), str(Path(standin.__file__).parent / "site") * standin.loaded()]
        env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        runs = [
            partial(
                subprocess.run, [sys.executable, *command, script], env=env, check=True, capture_output=True
            )
            for command in (["-m", "devmem", "run"], [])
        ]
        ours, plain = compare(*runs, number=1, repeat=9)
    yield "a one-line script under devmem run", f"python, {seconds(ours - plain)} less", ours, plain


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
    transfers,
    async_transfers,
    views,
    many_live_buffers,
    fresh_large_buffer,
    varied_sizes,
    alloc_in_blocks,
    changing_queues,
    keeping,
    eight_threads,
    importing,
    starting,
)

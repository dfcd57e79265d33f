"""What the checks cost: `report()` in a loop, `devmem run` around one, the peak, and `devmem show`."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import devmem
from devmem._core.ledger import ledger
from devmem._run.collect.recording import Recording
from tests.untrack import forget_the_checks

from .speed import LOOPS
from .timing import compare, median_pair, timer


@contextlib.contextmanager
def as_under_devmem_run():
    recording = Recording(json.dumps)
    recording.track()
    try:
        yield
    finally:
        recording.stop()


def report_in_a_loop(peer):
    host = np.linspace(1, 50, 1024, dtype=np.float32)
    x, y = peer.array(host), peer.array(host)

    def step():
        z = x
        for _ in range(25):
            z = ((z + y) * 0.5 - y) + x

    def reported_step():
        step()
        devmem.report(file=io.StringIO())

    def reported(measure=timer(reported_step, 50, finish=peer.finish)):  # noqa: B008
        try:
            reported_step()  # The first call looks through the heap.
            return measure()
        finally:
            forget_the_checks()

    times = median_pair(reported, timer(step, 50, finish=peer.finish), 41)
    yield "a step of 100 small array operations and one report()", "without devmem", *times


def under_devmem_run(peer):
    """The library's own loops, with and without what `devmem run` sets up around a script."""
    host = np.linspace(1, 50, 1024, dtype=np.float32)
    x, y = peer.array(host), peer.array(host)

    def tracked(measure):
        with as_under_devmem_run():
            # Each new call stack is saved at once, which a real run does only at its start.
            return [measure() for _ in range(2)][1]

    for name, loop in LOOPS.items():
        measure = timer(partial(loop, peer, x, y), 20, finish=peer.finish)
        yield f"{name} under devmem run", "untracked", *median_pair(partial(tracked, measure), measure, 41)


def new_peaks(peer):
    """Every timed allocation is a new peak, while many other lines hold memory."""

    def beside(count):
        source = "\n".join(["kept = []", *["kept.append(devmem.alloc(256))"] * count])
        with devmem.Pool(), devmem.scope():
            devmem.close(
                [devmem.alloc(256) for _ in range(count + 20_000)]
            )  # So that the pool has the blocks.
            ledger.stacks = ledger.new_stack_table()
            exec(compile(source, "lines.py", "exec"), {"devmem": devmem})
            with devmem.peak():
                seconds = timer("kept.append(devmem.alloc(256))", 20_000, {"devmem": devmem, "kept": []})()
        forget_the_checks()
        return seconds

    times = median_pair(partial(beside, 10_000), partial(beside, 100), 7)
    yield "an allocation that makes a new peak, beside 10,000 call stacks", "beside 100", *times


def many_ranks(peer):
    if not hasattr(peer, "cl"):  # It uses no device.
        return
    script = "import time, devmem\nk = []\nfor _ in range(300): k.append(devmem.alloc(99)), time.sleep(0.01)"
    run = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(script)
        run([sys.executable, "-m", "devmem", "run", "--json", "job.json", "job.py"], cwd=folder)
        for rank in range(1000):
            Path(folder, f"{rank}.json").hardlink_to(Path(folder, "job.json"))

        def show(count):
            return lambda: run(
                [sys.executable, "-m", "devmem", "show", *[f"{n}.json" for n in range(count)]], cwd=folder
            )

        yield "devmem show of 1,000 ranks", "of 100", *compare(show(1000), show(100), number=1, repeat=3)


BENCHMARKS = (report_in_a_loop, under_devmem_run, new_peaks, many_ranks)

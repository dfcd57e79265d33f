"""Threads, cancellations, interrupts and exits: no hang, no crash, and nothing left reserved."""

import pytest

from tests.marks import needs
from tests.support import ROOT, python

WORKLOADS = [
    *["threads", "releasing", "cancelled", "flat", "recorded", "spilling_threads"],
    *[
        pytest.param(name, marks=needs("interval timer that sends a signal"))
        for name in ("interrupted", "handlers", "spilling_interrupted", "spilling_handlers")
    ],
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_promises_hold(backend, workload, soak):
    result = python(
        "-P", "-m", "tests.stress.chaos", workload, backend, 10 if soak else 1, cwd=ROOT, timeout=1100
    )
    assert result.returncode == 0, result.stdout + result.stderr


EVERYTHING_OPEN = """
import contextvars, sys, numpy as np, devmem
class Late:
    def __del__(self, release_all=devmem.release_all): release_all()
if __name__ == "__main__":
    pool, scope = devmem.Pool().__enter__(), devmem.scope().__enter__()
    buffers = [devmem.zeros(2**24, np.uint8) for _ in range(3)]
    array, handle = buffers[0].array, buffers[1].data
    buffers[1].close()
    late = Late()
    contextvars.ContextVar("dies last").set((devmem.alloc(1), devmem.alloc(1).array))
    stream = devmem.batches(np.zeros((64, 64)), 8)
    batch = next(iter(stream))
    workers = devmem.Workers()
    shared = devmem.share(np.ones(9)).__enter__()
    assert workers.submit(np.sum, shared).result() == 9
    for _ in range(20):
        buffers[2].fill(1)
    sys.exit(3)
"""


def test_exit_with_everything_open_keeps_the_code_and_a_clean_stderr(backend, tmp_path):
    (tmp_path / "job.py").write_text(EVERYTHING_OPEN)
    result = python("-W", "default::ResourceWarning", tmp_path / "job.py")
    assert (result.returncode, result.stderr) == (3, "")

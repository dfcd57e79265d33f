"""CuPy's pool counts a request as its own while the driver is still deciding. devmem must not."""

import pytest

import devmem
from tests import standin
from tests.run.test_findings import kinds
from tests.support import MiB

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("cuda")]

# After a refusal the pool runs a collection and asks again. Sleeping there lets the sampler see the request.
SLOW_REFUSAL = """
import gc, time, cupy
def refuse(nbytes):
    gc.callbacks.append(lambda phase, info: info["generation"] == 2 and time.sleep(0.05))
    try:
        cupy.empty(nbytes, "u1")
    finally:
        gc.callbacks.pop()
"""
# The stand-in has no NVML, so its own count serves as the meter.
STANDIN_METER = """
from devmem._backends.meters import NvidiaMeter
from tests import standin
NvidiaMeter.process_bytes = lambda self: standin.counters().used[0]
"""


def test_a_snapshot_leaves_out_a_request_that_the_driver_has_not_answered():
    import cupy

    seen = []

    def ask_driver(nbytes):
        now = devmem.snapshot()
        seen.append((now.library_bytes, now.library_cached_bytes))
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)

    with devmem.install(), cupy.cuda.using_allocator(cupy.cuda.MemoryPool(ask_driver).malloc):
        kept = cupy.empty(4 * MiB, "u1")
        cupy.empty(8 * MiB, "u1")
        cupy.empty(20 * MiB, "u1")
        assert seen == [(0, 0), (kept.nbytes, 0), (kept.nbytes, 8 * MiB)]
        with pytest.raises(MemoryError):
            cupy.empty(375 << 30, "u1")
        assert seen[3:] == [(4 * MiB, 28 * MiB), (4 * MiB, 0), (4 * MiB, 0)]
        cupy.empty(2 * MiB, "u1")
        assert devmem.snapshot().library_cached_bytes == 2 * MiB


@pytest.mark.parametrize("share", [0.99, 40], ids=["fits an empty device", "fits no device"])
def test_a_refused_request_is_no_hoarding_cache(examine, share):
    _, _, run = examine(
        f"{SLOW_REFUSAL}\ntotal = cupy.cuda.runtime.memGetInfo()[1]\n"
        f"kept = cupy.empty(total // 50, 'u1')\nrefuse(int(total * {share}))"
    )
    assert kinds(run) == ["out_of_memory"]


def test_one_threads_request_is_not_added_to_what_another_fetched(examine):
    _, _, run = examine("""
        import contextlib, threading, cupy
        def ask_driver(nbytes):
            if nbytes > 1 << 30:
                other = threading.Thread(target=cupy.empty, args=(4 << 20, "u1"))
                other.start()
                other.join()
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool(ask_driver).malloc)
        cupy.empty(375 << 30, "u1")
    """)
    assert kinds(run) == ["out_of_memory"]


@pytest.mark.skipif(not standin.loaded(), reason="reads the stand-in's counters")
def test_a_refused_request_does_not_clear_the_line_that_lost_the_memory(examine):
    _, _, run = examine(
        f"{STANDIN_METER}{SLOW_REFUSAL}kept = cupy.empty(1)\n"
        "for _ in range(40): cupy.cuda.runtime.malloc(8 << 20), time.sleep(0.05)\nrefuse(375 << 30)"
    )
    assert [(each["kind"], each["line"]) for each in run["findings"][1:]] == [("untracked_growth", 14)]
    assert run["findings"][1]["bytes"] > 200 * MiB


@pytest.mark.skipif(not standin.loaded(), reason="reads the stand-in's counters")
def test_memory_on_its_way_from_the_driver_to_the_pool_is_not_untracked(examine):
    _, _, run = examine(f"""{STANDIN_METER}
import time, cupy
def ask_driver(nbytes):
    memory = cupy.cuda.Memory(nbytes)
    time.sleep(0.1)
    return cupy.cuda.MemoryPointer(memory, 0)
cupy.cuda.set_allocator(cupy.cuda.MemoryPool(ask_driver).malloc)
levels = []
for level in range(9): levels.append(cupy.empty(1 << 20 << level, "u1")), time.sleep(0.05)
""")
    assert run["allocations"] == 9 and "untracked_growth" not in kinds(run)

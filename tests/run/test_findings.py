"""Each kind of finding, on a program that has it, and none on programs that only look so."""

import os
import re
from pathlib import Path

import pyopencl
import pytest

from tests.marks import on_standin
from tests.run.test_run import UPLOAD
from tests.support import MiB


def kinds(run):
    return [each["kind"] for each in run["findings"]]


def test_a_leak_behind_a_shared_helper_is_put_on_the_caller(backend, examine):
    code, lines, run = examine(
        f"{UPLOAD[backend]}\nhistory = []\nfor step in range(100):\n"
        "    tiles = [new(1 << 20) for _ in range(step % 7 * 5)]\n    history.append(new(64))"
    )
    # PoCL 7 frees in a thread of its own, which falls behind on a busy machine.
    assert code == 1 and kinds(run) in (["growth"], ["growth", "backlog"]) and run["findings"][0]["line"] == 5
    assert "job.py:1 in <lambda>, called from job.py:5" in lines[0] and f"{backend}:0" in lines[0]
    assert "`history`, a global" in lines[1] and ".get()" in lines[2]
    assert run["allocations"] == 1575 and any("1,575 allocations" in line for line in lines[3:])


@pytest.mark.parametrize(
    "loop",
    [
        "for epoch in range(8):\n    tiles = []\n    for _ in range(700): tiles.append(new(4096))",
        "table = [[str(n)] for n in range(500_000)]\nfor pages in range(1, 200): new(pages * 1024)",
        "x = new(1 << 20)\nfor _ in range(100): x = x + 1\nx.get()",
    ],
    ids=["epochs", "large heap", "running ahead"],
)
def test_a_healthy_program_has_no_finding(backend, examine, loop):
    code, lines, run = examine(f"{UPLOAD[backend]}\n{loop}")
    assert (code, lines[0], kinds(run)) == (0, "devmem: no leak found", [])


def test_a_program_that_was_not_seen_to_allocate_gets_no_all_clear(examine):
    code, lines, run = examine("print(1)")
    assert code == 0 and "saw no device allocations" in lines[0] and run["allocations"] == 0


@on_standin
@pytest.mark.only("cuda")
@pytest.mark.parametrize("is_caught", [False, True])
def test_out_of_memory_names_the_local_that_held_it_at_that_moment(backend, examine, is_caught):
    _, lines, run = examine(f"""
        import cupy, contextlib
        from tests import standin
        standin.set_capacity(64 << 20)
        def main():
            results = []
            while True:
                results.append(cupy.empty(4 << 20, "u1"))
        with contextlib.suppress({"MemoryError" if is_caught else ""}):
            main()
    """)
    first = run["findings"][0]
    assert (first["kind"], first["line"], first["bytes"], first["device"]) == (
        "out_of_memory",
        8,
        4 * MiB,
        "cuda:0",
    )
    assert "64.0 MiB from job.py:8 in main was held by `results`, a local of main()" in lines[1]
    assert len(run["failures"]) == 1 and not [line for line in lines if "traceback" in line or "1/0" in line]


def test_one_huge_request_is_the_finding(backend, examine):
    _, lines, run = examine(f"{UPLOAD[backend]}\nsmall = new(100)\nnew(375 << 30)")
    assert kinds(run) == ["out_of_memory"] and "asked for 375.0 GiB" in lines[0]
    assert "request alone" in lines[1] and "shapes" in lines[2]


def test_a_pools_limit_is_named_when_it_is_what_refuses(backend, examine):
    _, lines, _ = examine(
        "import devmem\npool = devmem.Pool(limit='2MiB')\na = pool.alloc(2**21)\npool.alloc(9)"
    )
    assert "2.0 MiB of the 2.0 MiB limit is in use" in lines[0] and "`a`, a global" in lines[1]


@pytest.mark.parametrize("set_up", ["", "import gc; gc.disable()"])
def test_memory_that_waits_for_the_collector_is_a_cycle_and_no_leak(backend, examine, set_up):
    code, lines, run = examine(
        f"{UPLOAD[backend]}\n{set_up}\nclass Solver:\n    def __init__(self):\n"
        "        self.maps, self.me = new(1 << 18), self\nfor _ in range(200): Solver()"
    )
    assert code == 0 and kinds(run) == ["cycle"] and "50.0 MiB" in lines[0] and "job.py:5" in lines[0]


def test_the_final_look_comes_before_exit_handlers_which_may_still_close_buffers(backend, examine):
    code, lines, _ = examine(
        f"{UPLOAD[backend]}\nimport atexit, devmem\nnamespace = {{'kept': new(100 << 20)}}\n"
        "atexit.register(namespace.clear)\natexit.register(devmem.alloc(1).close)"
    )
    assert (
        code == 0
        and "100.0 MiB held" in "".join(lines[:5])
        and "  held by __main__.namespace['kept']" in lines
    )


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("program", "kind", "line", "words"),
    [
        ("cupy.empty(100 << 20, 'u1')", None, None, "CuPy's pool caches 100.0 MiB on cuda:0"),
        ("cupy.empty(100 << 20, 'u1')\ntiny = cupy.empty(4)", "library_cache", 3, "keeps 100.0 MiB"),
        ("for n in range(1, 21): cupy.empty(n << 20, 'u1')", "library_cache", 2, "held 210.0 MiB"),
        ("cupyx.empty_pinned(100 << 20, 'u1')", "pinned", 2, "128.0 MiB of host memory"),
        ("import devmem; devmem.pinned(128 << 20).close()", "pinned", 2, "devmem.trim()"),
    ],
    ids=["cached", "pinned block", "hoarding", "CuPy's pinned pool", "devmem's"],
)
def test_what_cupy_caches_and_pins_is_explained(backend, examine, program, kind, line, words):
    code, lines, run = examine(f"import cupyx, cupy\n{program}")
    assert [(each["kind"], each["line"]) for each in run["findings"]] == [(kind, line)] * bool(kind)
    assert code == 0 and words in "\n".join(lines[:3])


@pytest.mark.only("opencl")
def test_a_pyopencl_pool_that_hoards_is_a_finding(backend, examine):
    _, lines, run = examine(
        f"{UPLOAD[backend]}\npool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(q))\n"
        "for n in range(1, 21): pool.allocate(n << 20)"
    )
    assert kinds(run) == ["library_cache"] and "job.py:3" in lines[1] and "free_held()" in lines[2]


LOSES_MEMORY = """
import ctypes, os, time
libc = ctypes.{}("ucrtbase" if os.name == "nt" else None)
libc.malloc.restype = libc.memset.restype = ctypes.c_void_p
def simulate(nbytes):
    return libc.memset(ctypes.c_void_p(libc.malloc(nbytes)), 1, ctypes.c_size_t(nbytes))
for source in range(8):
    time.sleep(0.05)
    simulate(115 << 20)
    libc.free(ctypes.c_void_p(simulate(60 << 20)))
"""


@pytest.mark.only("opencl")
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["lets go of the GIL", "keeps the GIL"])
def test_a_c_library_that_loses_memory_is_pinned_to_its_call(backend, examine, library):
    code, lines, run = examine(UPLOAD[backend] + LOSES_MEMORY.format(library))
    assert code == 0 and kinds(run) == ["untracked_growth"] and run["findings"][0]["bytes"] > 600 * MiB
    assert "job.py:6 in simulate, called from job.py:9" in lines[0]


@pytest.mark.only("cuda")
def test_on_a_gpu_host_memory_is_not_device_memory(backend, examine):
    _, _, run = examine(f"{UPLOAD[backend]}; new(1)" + LOSES_MEMORY.format("CDLL").replace("115", "40"))
    assert kinds(run) == []


@pytest.mark.only("opencl")
def test_compiling_kernels_is_not_growth(backend, examine, tmp_path):
    code = (
        f"{UPLOAD[backend]}\nx, kernels = new(64), []\nfor n in range(30):\n"
        "    kernels.append(cl.Program(q.context, 'kernel void k(global char *x) { *x = %d; }' % "
        "n).build().k)\n"
        "    kernels[-1](q, (1,), None, x.data).wait()"
    )
    assert kinds(examine(code, env={"POCL_CACHE_DIR": str(tmp_path / "cache")})[2]) == []


@pytest.mark.only("opencl")
@pytest.mark.parametrize("keeps", [True, False])
def test_pyclesperanto_is_named_only_if_its_results_are_kept(backend, examine, tmp_path, keeps):
    # It has an OpenCL loader of its own, which needs the driver's full path.
    libraries = Path(pyopencl.__file__).parent / ".libs"
    # With no cached kernel, the first step takes about 80 MiB for the driver's compiler.
    env = {"HOME": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path / "cache")}
    for name in (
        [each for each in os.listdir(libraries) if each.endswith(".icd")] if libraries.exists() else []
    ):
        (tmp_path / name).write_text(str(libraries / (libraries / name).read_text().strip()))
        env["OCL_ICD_VENDORS"] = str(tmp_path)
    code = f"""
        import numpy as np, pyclesperanto as cle
        image, results = cle.push(np.ones((1024, 1024), np.float32)), []
        for step in range({100 if keeps else 1000}):
            result = cle.add_image_and_scalar(image, scalar=step)
            assert cle.pull(result)[0, 0] == step + 1
            results += [result] * {keeps}
    """
    status, lines, run = examine(code, env=env)
    assert (status, kinds(run)) == ((1, ["growth"]) if keeps else (0, []))
    assert re.search("job.py:5 .* 400.0 MiB" if keeps else "no leak found", lines[0])

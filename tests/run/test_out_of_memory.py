"""The first three lines of an out-of-memory finding give its cause and a fix, and it is the only finding."""

import textwrap

import pytest

from tests.backends.opencl import client
from tests.marks import on_standin
from tests.run.test_findings import kinds
from tests.run.test_run import UPLOAD
from tests.support import MiB

START = "import cupy, threading; from tests import standin; standin.set_capacity(256 << 20); M = 1 << 20"
STOCK_ADVICE = ("Keep less on the device", "tore .get()")

# Each program starts on line 2. It comes with what those lines must say, and what they must not.
CASES = {
    "another library": (
        """
        theirs, mine = cupy.cuda.runtime.malloc(200 * M), cupy.empty(20 * M, "u1")
        cupy.empty(100 * M, "u1")
        """,
        ["200.0 MiB of the card belonged to something else"],
        ["`mine`"],
    ),
    "another library, by NVML": (
        """
        standin.set_capacity(4 << 30); standin.show_to_nvml()
        theirs = cupy.cuda.runtime.malloc(3 << 30)
        cupy.empty(2 << 30, "u1")
        """,
        ["another library in this process"],
        [],
    ),
    "the cache of a second pool": (
        """
        pool = cupy.cuda.MemoryPool()
        pool.malloc(200 * M)
        cupy.empty(100 * M, "u1")
        """,
        ["200.0 MiB was only in the cache of CuPy's pool", "your_pool.free_all_blocks()"],
        [],
    ),
    "growing sizes": (
        """
        for n in range(2, 30, 2): cupy.empty(n * M, "u1")
        cupy.cuda.runtime.malloc(100 * M)
        """,
        [
            "job.py:3 in <module> failed",
            "210.0 MiB was only in the cache",
            "sizes from job.py:2",
            "default_memory_pool().free_all_blocks()",
        ],
        [],
    ),
    "a small array in a large block": (
        """
        cupy.empty(150 * M, "u1")
        small = cupy.empty(10)
        cupy.empty(160 * M, "u1")
        """,
        ["was only in the cache", "80 B from job.py:3", "free_all_blocks() before job.py:3"],
        [],
    ),
    "an idle card": (
        """
        cupy.cuda.Device(1).use(); table, kept = cupy.empty(M, "u1"), []
        for name in "abc":
            worker = threading.Thread(target=lambda: kept.append(cupy.empty(100 * M, "u1")), name=name)
            worker.start(); worker.join()
        """,
        ["cuda:1 was idle", "Threads a, b, c ran on cuda:0, and Thread MainThread on cuda:1", "Device(n)"],
        [],
    ),
    "temporaries": (
        """
        x = cupy.empty(15 * M, "f4")
        y = (x + 1) * ((x + 2) * ((x + 3) *
            (x + 4)))
        """,
        ["3 temporaries of that one expression", "180.0 MiB", "in place"],
        [],
    ),
    "the limit of CuPy's pool": (
        """
        cupy.get_default_memory_pool().set_limit(64 * M)
        kept = cupy.empty(40 * M, "u1")
        cupy.empty(30 * M, "u1")
        """,
        ["40.0 MiB of the 64.0 MiB limit", "set_limit()", "`kept`"],
        ["256.0 MiB"],
    ),
    "DLPack consumers": (
        """
        shared = []
        while True:
            latest = cupy.empty(4 * M, "u1")
            shared.append(cupy.from_dlpack(latest))
        """,
        ["DLPack consumers in `shared`", "kept growing"],
        ["`latest`"],
    ),
    "DLPack capsules": (
        """
        shared = []
        while True:
            latest = cupy.empty(16 * M, "u1")
            shared.append(latest.__dlpack__())
        """,
        ["DLPack consumers in `shared`"],
        ["`latest`"],
    ),
    "small slices": (
        """
        corners = []
        while True:
            latest = cupy.empty(4 * M, "u1")
            corners.append(latest[:10])
        """,
        ["small slices in `corners`", ".copy()"],
        ["`latest`"],
    ),
    "the traceback of a cell": (
        """
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance(user_ns={"cupy": cupy}).run_cell
        cell("def train():\\n    big = cupy.empty(200 << 20, 'u1')\\n    1 / 0")
        cell("train()"); cell("train()")
        """,
        ["the traceback of an error", "locals of train()"],
        ["Break the cycle"],
    ),
    "a name that is bound again": (
        """
        for size in (100, 120, 140):
            x = cupy.empty(size * M, "u1")
        """,
        ["`x`", "Delete it first"],
        [],
    ),
    "a comprehension": (
        """
        tiles = [cupy.empty(10 * M, "u1") for _ in range(30)]
        """,
        ["comprehension"],
        ["temporar", "compiled"],
    ),
}


@on_standin
@pytest.mark.only("cuda")
@pytest.mark.parametrize("name", CASES)
def test_the_cause_leads(backend, examine, tmp_path, name):
    program, needed, wrong = CASES[name]
    _, lines, run = examine(START + textwrap.dedent(program), env={"IPYTHONDIR": str(tmp_path)})
    lead = "\n".join(lines[:3])
    assert kinds(run) == ["out_of_memory"], lines
    assert all(words in lead for words in needed), lead
    assert not any(words in lead for words in (*wrong, *STOCK_ADVICE)), lead


@on_standin
@pytest.mark.only("cuda")
def test_threads_that_meet_it_together_give_one_finding(backend, examine):
    _, lines, run = examine(f"""{START}
kept, barrier = cupy.empty(200 * M, "u1"), threading.Barrier(4)
def work():
    barrier.wait()
    cupy.empty(100 * M, "u1")
for _ in range(4): threading.Thread(target=work).start()
""")
    assert kinds(run) == ["out_of_memory"] and "4 times" in lines[0] and "`kept`" in lines[1]


def test_a_leak_that_ends_in_a_caught_error_is_one_finding_and_still_fails_the_run(backend, launch, examine):
    code, lines, run = examine(
        f"{UPLOAD[backend]}\nkept = []\n"
        "try:\n    while True: kept.append(new(1 << 20))\nexcept Exception: pass",
        flags=["--limit", "50MiB"],
    )
    (found,) = run["findings"]
    assert (code, found["kind"], found["includes"]) == (1, "out_of_memory", ["growth"])
    assert "50.0 MiB limit" in lines[0] and "--limit" in lines[0] and "GiB" not in lines[0]
    assert "`kept`, a global. It kept growing." in lines[1]


@pytest.mark.only("opencl")
def test_temporaries_are_told_from_the_operands_that_pyopencl_names(backend, examine):
    _, lines, _ = examine(
        f"{UPLOAD[backend]}\nx = new(4 << 20)\ny = (x + 1) * ((x + 2) * (x + 3))", flags=["--limit", "18MiB"]
    )
    assert "3 temporaries" in lines[1]


@pytest.mark.only("opencl")
@pytest.mark.parametrize("is_limited", [False, True])
def test_a_c_librarys_refused_request_has_its_size_its_line_and_its_file(
    backend, examine, tmp_path, is_limited
):
    path = client.build_linked(tmp_path, "solver", "-O2")
    nbytes = 100 * MiB if is_limited else 1 << 40
    _, lines, run = examine(
        f"{UPLOAD[backend]}\nfrom tests.backends.opencl import client\n"
        f"assert not client.load({str(path)!r}).make(q.context.int_ptr, {nbytes})",
        flags=["--limit", "64MiB"] * is_limited,
    )
    (found,) = run["findings"]
    assert (found["kind"], found["line"], found["bytes"]) == ("out_of_memory", 3, nbytes) and not run[
        "processes"
    ][0]["error"]
    assert (
        path.name in lines[0] and ("64.0 MiB limit" if is_limited else "more than the device's") in lines[1]
    )

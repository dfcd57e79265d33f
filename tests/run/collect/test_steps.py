"""What counts as a step and as going on, and whose line a library's memory gets."""

import pytest

from tests.backends.opencl import client
from tests.marks import on_standin
from tests.run.test_findings import kinds
from tests.run.test_run import UPLOAD
from tests.support import MiB

LIBRARY = """
import concurrent.futures, logging
kept = []
def set_up(new, count):
    logging.getLogger("solver").findCaller()  # So Python has made this frame's object before devmem looks.
    for _ in range(count):
        kept.append(new(4096))
def frames(new):
    while True:
        yield new(4096)
def in_the_background(make, count=1):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: [kept.append(make(4096, "u1")) for _ in range(count)]).result()
"""
LAUNCH = {
    "opencl": 'k = cl.Program(q.context, "kernel void k(global char *x) {}").build().k\n'
    "launch = lambda x: k(q, (1,), None, x.data)",
    "cuda": """k = cupy.RawKernel('extern "C" __global__ void k(char *x) {}', "k")\n"""
    "launch = lambda x: k((1,), (1,), (x,))",
}


@pytest.fixture
def with_library(backend, examine, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/solver.py").write_text(LIBRARY)
    start = (
        f"{UPLOAD[backend]}; import sys; sys.path.append({str(tmp_path / 'site-packages')!r}); import solver"
    )
    return lambda code: examine(f"{start}\n{code}")


@pytest.mark.only("opencl")
@pytest.mark.parametrize(
    ("program", "leaks"),
    [
        ("for _ in range(2): solver.set_up(make, 100)", False),
        ("for _ in range(50): solver.set_up(make, 4)", True),
        ("solver.set_up(make, 2000)", True),
        ("kept = []\nfor frame, _ in zip(solver.frames(make), range(50)): kept.append(frame)", True),
    ],
    ids=["two calls", "fifty calls", "the library's own long loop", "a generator"],
)
def test_one_call_of_a_library_is_one_step(with_library, program, leaks):
    code, _, run = with_library(
        f"import functools; make = functools.partial(cl.Buffer, q.context, 1)\n{program}"
    )
    assert (code, kinds(run)) == (leaks, ["growth"] * leaks)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_program_that_goes_on_launching_has_gone_on(backend, examine, leaks):
    code, _, run = examine(f"""{UPLOAD[backend]}
{LAUNCH[backend]}
tables = []
for frame in range(60):
    while len(tables) < {"frame + 1" if leaks else 200}:
        tables.append(new(4096))
    launch(tables[0])
""")
    assert (code, kinds(run)) == (leaks, ["growth"] * leaks)


@pytest.mark.only("cuda")
def test_what_a_librarys_thread_makes_in_one_call_is_one_step(with_library):
    code, _, run = with_library("for _ in range(2): solver.in_the_background(cupy.empty, 100)")
    assert (code, kinds(run)) == (0, [])


@pytest.mark.only("cuda")
def test_a_librarys_thread_is_put_on_the_line_that_waits_for_it(with_library):
    _, lines, run = with_library(
        "for _ in range(60):\n    solver.in_the_background(cupy.empty); solver.kept.pop()\n"
        "    solver.in_the_background(cupy.empty)"
    )
    (found,) = run["findings"]
    assert (found["line"], found["file"].rpartition("/")[2]) == (4, "job.py")
    assert lines[0].startswith("devmem: job.py:4 in <module> kept growing")


@pytest.mark.only("opencl")
@pytest.mark.parametrize("call", ["make(context, 3000)", "make_in_a_thread(context)"])
def test_a_c_librarys_leak_names_its_file_and_the_scripts_line(backend, examine, tmp_path, call):
    path = client.build_linked(tmp_path, "solver", "-O2")
    code, lines, run = examine(
        f"{UPLOAD[backend]}; from tests.backends.opencl import client\n"
        f"library, context = client.load({str(path)!r}), q.context.int_ptr\n"
        f"for _ in range(60):\n    library.{call}"
    )
    assert (code, kinds(run), run["findings"][0]["line"]) == (1, ["growth"], 4)
    assert path.name in lines[0] and "job.py:4" in lines[0] and path.name in lines[2]


@pytest.mark.only("opencl")
def test_numpys_arrays_are_no_growth_of_a_cpu_device(backend, examine):
    _, lines, run = examine(
        f"{UPLOAD[backend]}; import time\nx, results = new(4 << 20), []\n"
        "for _ in range(40): results.append(x.get()), time.sleep(0.01)"
    )
    assert (lines[0], kinds(run)) == ("devmem: no leak found", [])


@on_standin
@pytest.mark.only("cuda")
def test_a_stack_is_judged_on_each_device_alone(backend, examine):
    _, _, run = examine("""
        import cupy
        kept = []
        for step in range(100):
            with cupy.cuda.Device(step % 2):
                latest = cupy.empty(1024, "u1")
            kept += [latest] * (step % 2 == 0)
    """)
    assert [(each["kind"], each["device"], each["bytes"]) for each in run["findings"]] == [
        ("growth", "cuda:0", 50 * 1024)
    ]


@pytest.mark.only("cuda")
def test_the_lines_that_feed_one_holder_are_one_finding(backend, examine):
    _, lines, run = examine(
        "import cupy\nhistory = []\nfor _ in range(50):\n    u = cupy.empty(2048, 'u1')\n"
        "    v = cupy.empty(1024, 'u1')\n    history.append((u, v))"
    )
    assert kinds(run) == ["growth"] and "`history`" in lines[1] and "50.0 KiB from job.py:5" in lines[3]


@pytest.mark.only("cuda")
def test_a_cache_for_each_stream_is_blamed_on_the_streams(backend, examine):
    _, lines, run = examine("""
        import cupy
        streams = [cupy.cuda.Stream() for _ in range(40)]
        for stream in streams:
            with stream:
                cupy.empty(4 << 20, "u1")
    """)
    assert kinds(run) == ["library_cache"] and "40 streams" in lines[1] and "sizes" not in "".join(lines[:3])


@pytest.mark.only("cuda")
def test_memory_in_a_cycle_is_not_also_counted_as_cached(backend, examine):
    _, lines, run = examine(
        "import cupy, gc\ngc.disable()\nfor _ in range(50):\n    cycle = [cupy.empty(2 << 20, 'u1')]\n"
        "    cycle.append(cycle)"
    )
    assert (
        kinds(run) == ["cycle"] and "100.0 MiB held, 0 B cached" in run["processes"][0]["devices"][0]["text"]
    )
    assert "caches" not in "\n".join(lines)


def test_the_peak_has_the_lines_that_were_alive_then(backend, examine):
    _, lines, run = examine(f"""{UPLOAD[backend].partition("new = ")[0]}
new = {"cupy.empty" if backend == "cuda" else "__import__('functools').partial(cl.array.empty, q)"}
def calibrate():
    table = new(28 << 20, "u1")
def solve():
    field = new(21 << 20, "u1")
    work = new(19 << 20, "u1")
calibrate(); solve()
""")
    peak = run["peak"]
    assert peak["bytes"] == 40 * MiB and "21.0 MiB from job.py:6 in solve, 19.0 MiB from job.py:7" in lines[1]
    assert [(each["line"], each["function"], each["bytes"]) for each in peak["lines"]] == [
        (6, "solve", 21 * MiB),
        (7, "solve", 19 * MiB),
    ]
    assert [[call["line"] for call in each["calls"]] for each in peak["stacks"]] == [[8, 6], [8, 7]]
    assert [row["where"] for row in run["processes"][0]["lines"]][::2] == [
        "job.py:6 in solve",
        "job.py:4 in calibrate",
    ]

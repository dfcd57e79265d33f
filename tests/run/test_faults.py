"""Crashes, refused calls and memory that queued work keeps. And what the program cannot do to devmem."""

import signal

import pytest

from tests.marks import needs
from tests.run.test_findings import kinds
from tests.run.test_run import UPLOAD
from tests.support import WINDOWS, MiB

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

START = UPLOAD["opencl"]
KERNEL = 'k = cl.Program(q.context, "kernel void k(global int *x, long n) { x[n] = 1; }").build().k'
CRASH = "ctypes.pythonapi.Py_IncRef(8)"
CRASHED = {name: -getattr(signal, name, 0) for name in ("SIGSEGV", "SIGABRT", "SIGBUS")}  # The exit codes.
if WINDOWS:
    CRASH = "import faulthandler; faulthandler._read_null()"  # There ctypes catches a crash.
    CRASHED = {"SIGSEGV": 0xC0000005, "SIGABRT": 3}


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        (f"import faulthandler; faulthandler.enable(); {CRASH}", "SIGSEGV"),
        ("os.abort()", "SIGABRT"),
        pytest.param(
            "f = open('f', 'w+b', 0); f.write(b'x'); m = mmap.mmap(f.fileno(), 1); f.truncate(0); m[0]",
            "SIGBUS",
            marks=needs("way to shorten a mapped file"),
        ),
        (f"{KERNEL}; k(q, (1,), None, x.data, numpy.int64(1 << 44)).wait()", "SIGSEGV"),
    ],
    ids=["beside faulthandler", "abort", "bus error", "in the driver's thread"],
)
def test_a_crash_names_its_signal_and_its_line(examine, statement, name):
    code, lines, run = examine(
        f"{START}\nimport ctypes, mmap, numpy, os\nx = new(64)\ndef größe():\n    {statement}\ngröße()"
    )
    assert (code, kinds(run), run["findings"][0]["line"]) == (CRASHED[name], ["crash"], 5)
    assert f"{name} at job.py:5 in größe, called from job.py:6" in lines[0] and "--sanitize" in lines[2]


def test_a_childs_crash_is_a_finding_too(examine):
    code, lines, run = examine(
        "import multiprocessing, os\ndef work(): os.abort()\n"
        "if __name__ == '__main__':\n"
        "    method = 'spawn' if os.name == 'nt' else 'fork'\n"
        "    child = multiprocessing.get_context(method).Process(target=work); child.start(); child.join()"
    )
    assert (code, kinds(run)) == (0, ["crash"]) and "in process" in lines[0] and "job.py:2" in lines[0]


def test_a_refused_launch_names_both_lines_even_if_the_program_goes_on(examine):
    code, lines, run = examine(
        f"{START}; import numpy\n{KERNEL}\nbuffer = cl.Buffer(q.context, 1, 64)\nbuffer.release()\n"
        "for _ in range(3):\n    try: k(q, (1,), None, buffer, numpy.int64(0))\n    except cl.Error: pass"
    )
    assert (code, kinds(run), run["findings"][0]["line"]) == (0, ["misuse"], 6)
    assert all(f"job.py:{line} " in lines[0] for line in (3, 4, 6)) and "3 times" in lines[1]


QUEUED = """
import numpy
gate = cl.UserEvent(q.context)
cl.enqueue_barrier(q, wait_for=[gate] * {is_held})
for _ in range(50):
    cl.enqueue_fill_buffer(q, cl.Buffer(q.context, 1, 4 << 20), numpy.uint8(0), 0, 4 << 20)
    {is_held} or q.finish()
gate.set_status(0); q.finish()
"""


@pytest.mark.parametrize("is_held", [True, False])
def test_released_memory_that_queued_work_keeps_is_a_backlog(examine, is_held):
    code, lines, run = examine(START + QUEUED.format(is_held=is_held))
    assert code == 0 and kinds(run) == ["backlog"] * is_held
    if is_held:
        assert (run["findings"][0]["line"], run["findings"][0]["bytes"]) == (6, 200 * MiB)
        assert "queue.finish()" in lines[2]


def test_no_class_of_the_programs_can_make_devmem_raise_or_run_its_code(examine):
    code, lines, run = examine(f"""{START}
class Meta(type):
    __hash__ = None
class Rows(list, metaclass=Meta):
    _fields = ("only",)
    def __iter__(self): raise SystemExit("iterated")
    @property
    def __class__(self): raise SystemExit("asked for its class")
kept = Rows()
for _ in range(100): kept.append(new(1024))
print("done")
""")
    assert (code, kinds(run), run["unchecked"]) == (1, ["growth"], []) and "`kept`" in lines[1]


def test_a_failure_of_devmems_own_stays_out_of_the_program_and_is_reported(examine):
    code, lines, run = examine(f"""{START}
from devmem._diagnostics.holders import search
search.HeapSearch.run = lambda *arguments, **options: 1 / 0
kept = [new(1024) for _ in range(20)]
""")
    assert code == 0 and not run["processes"][0]["error"] and "incomplete" in lines[0]
    assert "could not search for holders (ZeroDivisionError" in lines[1]

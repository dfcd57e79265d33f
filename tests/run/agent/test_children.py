"""Children are followed where they can be, and the report says so where they were not."""

import pytest

from tests.marks import needs
from tests.run.test_findings import kinds

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

LEAK = """
import os, sys, pyopencl as cl
context, kept = cl.create_some_context(False), []
for _ in range(100): kept.append(cl.Buffer(context, 1, 1024))
print(*[each for each in sys.path if each.endswith(("src", "site"))])
"""


@pytest.fixture
def parent(examine, tmp_path):
    (tmp_path / "leak.py").write_text(LEAK)
    return lambda code: examine(f"import os, subprocess, sys\ncommand = [sys.executable, 'leak.py']\n{code}")


def test_a_child_with_its_own_path_is_followed_and_reported_once(parent):
    code, lines, run = parent("""
def check(output): assert output.split() == [os.path.abspath("src").encode()], output
check(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "src"}))
needed = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT", "USERPROFILE") if name in os.environ}
check(subprocess.check_output(command, env={"PYTHONPATH": "src", **needed}))
setting = "set PYTHONPATH=src&&" if os.name == "nt" else "A=1 PYTHONPATH=src"
check(subprocess.check_output(f"{setting} {sys.executable} leak.py", shell=True))
os.environ["PYTHONPATH"] = "src"
assert os.system(" ".join(command)) == 0 and os.environ["PYTHONPATH"] == "src"
assert os.name == "nt" or subprocess.check_output(["/usr/bin/env"], env={}) == b""
""")
    assert (code, kinds(run), run["allocations"], run["unchecked"]) == (1, ["growth"], 400, [])
    assert not run["processes"][0]["error"] and lines[3].count("in process") == 3


def test_a_child_that_cannot_be_followed_is_named(parent):
    code, lines, run = parent(
        "import devmem; devmem.alloc(1).close()\n"
        "subprocess.run([sys.executable, '-I', 'leak.py'], check=True)\n"
        "subprocess.run('cmd /c dir' if os.name == 'nt' else ['sleep', '0.2'])"
    )
    assert code == 0 and "incomplete" in lines[0] and "no leak found" not in "".join(lines)
    assert len(run["unchecked"]) == 1 and "could not follow" in lines[1] and "-I leak.py" in lines[1]


OVERRUN = """
import multiprocessing, os, signal, sys, numpy as np, pyopencl as cl
def work(_):
    queue = cl.CommandQueue(context := cl.create_some_context(False))
    sys.kept = queue, cl.Buffer(context, 1, 400), context
    kernel = cl.Program(queue.context, "kernel void k(global int *x) { x[100] = 1; }").build().k
    kernel(queue, (1,), None, sys.kept[1]).wait()
if __name__ == "__main__":
    """


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(
            "with multiprocessing.get_context('spawn').Pool(1) as pool: pool.map(work, [0])",
            marks=needs("way to run code in a process that is terminated"),
        ),
        pytest.param(
            "done = multiprocessing.get_context('fork').Event()\n"
            "    def wait(): work(0), done.set(), signal.pause()\n"
            "    child = multiprocessing.get_context('fork').Process(target=wait)\n"
            "    child.start(); done.wait(); child.terminate(); child.join(); assert child.exitcode == -15",
            marks=needs("fork"),
        ),
        "work(0); os._exit(0)",
    ],
    ids=["a pool's with", "an idle worker", "os._exit"],
)
def test_guard_bytes_are_read_before_a_sudden_end(examine, ending):
    code, _, run = examine(OVERRUN + ending, flags=["--sanitize"])
    assert (code, kinds(run), run["unchecked"]) == (1, ["corruption"], []) and not run["processes"][0][
        "error"
    ]


def test_guard_bytes_that_were_never_read_are_named(examine):
    _, lines, run = examine(OVERRUN + "work(0); os.kill(os.getpid(), 9)", flags=["--sanitize"])
    assert kinds(run) == [] and "incomplete" in lines[0] and "guard bytes were never read" in lines[1]

"""There is a report however the program ends, and the program cannot tell that it is watched."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import zipapp

import psutil
import pytest

from tests.marks import needs
from tests.run.test_faults import CRASH, CRASHED
from tests.run.test_run import UPLOAD
from tests.support import OWN_TERMINAL, WINDOWS, eventually, press_ctrl_c, python

pytestmark = [pytest.mark.only("opencl"), pytest.mark.usefixtures("backend")]

LEAK = f"{UPLOAD['opencl']}\nhistory = []\ndef leak():\n    for _ in range(100): history.append(new(1024))\n"


@pytest.fixture
def start(tmp_path):
    """Starts a program in a process group of its own, and waits for its first line."""
    started = []

    def start(code, *flags):
        (tmp_path / "job.py").write_text(code)
        command = [sys.executable, "-m", "devmem", "run", "--json", "out.json", *flags, "job.py"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **OWN_TERMINAL, **pipes))
        return started[-1], int(started[-1].stdout.readline())

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("ending", "code", "name"),
    [
        ("os.kill(os.getpid(), 9)", *((9, None) if WINDOWS else (-9, "SIGKILL"))),
        (CRASH, CRASHED["SIGSEGV"], "SIGSEGV"),
        pytest.param("os.kill(os.getpid(), 1)", -1, "SIGHUP", marks=needs("signals")),
        ("os._exit(3)", 3, None),
    ],
)
def test_a_sudden_end_still_gives_the_finding_and_the_status(examine, ending, code, name):
    status, lines, run = examine(f"{LEAK}import ctypes, os\nleak()\n{ending}")
    assert (status, run["ending"], run["finished"]) == (code, name, True) and "kept growing" in "".join(
        lines[:5]
    )


@needs("signals")
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_sigterm_during_a_wait_in_the_driver_ends_it_with_a_report(start, send):
    process, _ = start(
        f"{LEAK}import os\nleak()\ncl.enqueue_marker(q, wait_for=[cl.UserEvent(q.context)])\n"
        "print(os.getpid(), flush=True)\nq.finish()"
    )
    getattr(os, send)(process.pid, signal.SIGTERM)
    _, report = process.communicate(timeout=20)
    assert process.returncode == -signal.SIGTERM and "kept growing" in report and "SIGTERM" in report


@pytest.mark.parametrize("is_typed", [True, pytest.param(False, marks=needs("signals"))])
def test_ctrl_c_reaches_the_program_exactly_once(start, is_typed):
    process, _ = start(
        "import os, signal, time\nseen = []\nsignal.signal(2, lambda *_: seen.append(2))\n"
        "print(os.getpid(), flush=True)\nwhile not seen: time.sleep(0.01)\ntime.sleep(0.5)\nprint(seen)"
    )
    press_ctrl_c(process.pid) if is_typed else process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[0] == "[2]\n" and process.returncode == 0


@needs("signals")
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_every_signal_that_the_program_handles_reaches_it(start, send):
    numbers = [signal.SIGALRM, signal.SIGXCPU, signal.SIGVTALRM, signal.SIGWINCH, signal.SIGRTMIN + 2]
    process, _ = start(
        f"import os, signal, time\nseen = []\nfor n in {list(map(int, numbers))}:\n"
        "    signal.signal(n, lambda n, _: seen.append(n))\nprint(os.getpid(), flush=True)\n"
        "while len(seen) < 5: time.sleep(0.01)\ntime.sleep(0.2)\nprint(*sorted(seen))"
    )
    for number in numbers:
        getattr(os, send)(process.pid, number)
    assert process.communicate(timeout=20)[0].split() == [str(int(each)) for each in sorted(numbers)]
    assert process.returncode == 0


@needs("signals")
def test_a_signal_that_lands_on_another_thread_is_passed_on(start):
    process, _ = start("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)")
    eventually(lambda: psutil.Process(process.pid).num_threads() > 1)
    time.sleep(0.2)  # Until the main thread waits.
    other = next(each.id for each in psutil.Process(process.pid).threads() if each.id != process.pid)
    os.kill(other, signal.SIGTERM)  # Linux gives it to that thread.
    process.communicate(timeout=10)
    assert process.returncode == -signal.SIGTERM


@needs("signals")
def test_a_signal_to_the_group_and_one_to_the_command_each_arrive_once(start):
    process, _ = start(
        "import os, signal, time\nseen = []\nfor n in (1, 2): signal.signal(n, lambda n, _: seen.append(n))\n"
        "print(os.getpid(), flush=True)\nwhile len(seen) < 2: time.sleep(0.01)\n"
        "time.sleep(0.2)\nprint(*sorted(seen))"
    )
    eventually(lambda: psutil.Process(process.pid).num_threads() > 1)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(0.002)  # The first is still being handled.
    os.kill(process.pid, signal.SIGHUP)
    assert process.communicate(timeout=10)[0] == "1 2\n"


def test_while_it_runs_there_is_one_warning_a_current_page_and_a_report_by_pid(start, tmp_path):
    process, pid = start(
        f"{UPLOAD['opencl']}\nimport os, time\nprint(os.getpid(), flush=True)\nhistory = []\n"
        "while not os.path.exists('stop'):\n    history.append(new(1 << 16)); time.sleep(0.01)",
        *("--html", "page.html", "--limit", "1GiB"),
    )
    warning = process.stderr.readline()
    assert re.fullmatch(
        r"devmem \[.* s\]: .*job.py:6.* keeps growing .* per second.* about \d+ (s|min) left.*\n", warning
    )
    assert eventually(lambda: "kept growing" in (tmp_path / "page.html").read_text())
    for each in (process.pid, pid):
        shown = python("-m", "devmem", "show", "--pid", each, cwd=tmp_path).stdout
        assert "job.py:6" in shown.partition("\n")[0] and "had not ended" in shown
    (tmp_path / "stop").touch()
    assert "devmem [" not in process.communicate(timeout=20)[1] and process.returncode == 0


@pytest.mark.parametrize(
    "loop", ["layers.append(new(4096)) if step < 60 else new(64)", "layers = layers[-40:] + [new(4096)]"]
)
def test_set_up_and_a_window_get_no_warning(launch, loop):
    result = launch(
        f"{UPLOAD['opencl']}\nimport time\nlayers = []\n"
        f"for step in range(250):\n    {loop}; time.sleep(0.008)"
    )
    assert result.stderr.startswith("\ndevmem: no leak found"), result.stderr


def test_the_json_is_current_while_it_runs_and_killing_devmem_kills_the_program(start, tmp_path):
    process, pid = start(f"{LEAK}import os, time\nleak()\nprint(os.getpid(), flush=True)\ntime.sleep(60)")

    def run():
        return json.loads((tmp_path / "out.json").read_text())["run"]

    assert eventually(lambda: (tmp_path / "out.json").exists() and run()["allocations"] == 100)
    assert run()["finished"] is False and run()["findings"][0]["pid"] == pid
    program = psutil.Process(pid)
    process.kill()
    assert eventually(lambda: not program.is_running() or program.status() == psutil.STATUS_ZOMBIE)
    assert "had not ended" in python("-m", "devmem", "show", tmp_path / "out.json").stdout


CHILDREN = {
    **{
        method: f"p = multiprocessing.get_context({method!r}).Process(target=work); p.start(); p.join()"
        for method in multiprocessing.get_all_start_methods()
    },
    "pool": "multiprocessing.get_context('spawn').Pool(1).apply(work)",
    "subprocess": "subprocess.run([sys.executable, '-c', 'import job; job.work()'], check=True)",
    "workers": "import devmem; devmem.isolated(work)",
    "dask": "from distributed import Client; Client(n_workers=1, "
    "dashboard_address=None).submit(work).result()",
}


@pytest.mark.parametrize("how", CHILDREN)
def test_a_leak_in_a_child_fails_the_run_and_names_the_process(examine, how):
    status, lines, run = examine(f"""
import multiprocessing, subprocess, sys, pyopencl as cl
def work():
    context, sys.kept = cl.create_some_context(False), []
    for _ in range(200):
        sys.kept.append(cl.Buffer(context, 1, 1024))
if __name__ == "__main__":
    {CHILDREN[how]}
""")
    found = run["findings"][0]
    assert (status, found["kind"], found["line"]) == (1, "growth", 6) and run["allocations"] > 170
    assert found["pid"] != run["processes"][0]["pid"] and f"in process {found['pid']}" in lines[0]


def test_the_scripts_own_modules_win_and_numpy_is_not_loaded_first(examine, tmp_path):
    for name in ("statistics", "queue", "json", "dis", "heapq"):
        (tmp_path / f"{name}.py").write_text("mine = True")
    code = "import sys, statistics, queue, json, dis, heapq\nstatistics.mine, queue.mine, json.mine\n"
    assert examine(code + "assert dis.mine and heapq.mine and 'numpy' not in sys.modules")[0] == 0
    for name in ("json", "dis", "heapq"):  # NumPy and PyOpenCL need these.
        (tmp_path / f"{name}.py").unlink()
    _, lines, _ = examine(f"{LEAK}leak()\nimport statistics, queue\nassert statistics.mine and queue.mine")
    assert "kept growing" in lines[0] and not [line for line in lines if "ended with" in line]


def test_a_scripts_module_wins_over_one_that_importing_devmem_needs(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/ast.py").write_text("mine = True")
    (tmp_path / "project/job.py").write_text("import ast; print(ast.mine)")
    result = python("-m", "devmem", "run", "project/job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "True\n") and "Error" not in result.stderr


def test_the_error_that_ends_a_module_is_named(backend, tmp_path):
    (tmp_path / "job.py").write_text(f"{UPLOAD[backend]}\nkept = new(4096)\nraise KeyError(1)")
    result = python("-m", "devmem", "run", "-m", "job", cwd=tmp_path)
    assert result.returncode == 1 and "the program ended with KeyError" in result.stderr


def test_stdin_zip_applications_and_interpreter_options_work(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(
        "import sys, threading; print(sys.stdin.read(), __debug__, sys.path, len(threading.enumerate()))"
    )
    zipapp.create_archive(tmp_path / "app")
    outputs = [
        subprocess.run(
            [sys.executable, "-O", *command, "app.pyz"],
            input="in",
            cwd=tmp_path,
            capture_output=True,
            text=True,
        ).stdout
        for command in (["-m", "devmem", "run"], [])
    ]
    assert outputs[0] == outputs[1] and outputs[0].startswith("in False")

"""However the program ends, its workers end with it and its exit code stands."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.marks import needs
from tests.support import ENDED_BY_CTRL_C, OWN_TERMINAL, WINDOWS, press_ctrl_c, python

STUCK = """
import ctypes, os, devmem
def stuck(_=None):
    os.write(1, b"%d\\n" % os.getpid())
    sleep = ctypes.PyDLL("kernel32").Sleep if os.name == "nt" else ctypes.PyDLL(None).sleep
    while True:
        sleep(100_000)  # With the GIL held, as in a driver that hangs.
"""

pytestmark = pytest.mark.timeout(120)


@contextmanager
def started(code):
    command = [sys.executable, "-c", STUCK + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **OWN_TERMINAL) as parent:
        try:
            yield parent
        finally:
            with suppress(ProcessLookupError):
                parent.kill() if WINDOWS else os.killpg(parent.pid, signal.SIGKILL)


def interrupt_only_the_parent(pid):
    os.kill(pid, signal.SIGINT)


def assert_ends(pid):
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("code", "send"),
    [
        ("with devmem.Workers() as pool: list(pool.map(stuck, range(9)))", press_ctrl_c),
        ("with devmem.Workers() as pool: pool.submit(stuck), pool.submit(stuck)", press_ctrl_c),
        ("pool = devmem.Workers(); pool.submit(stuck); pool.submit(stuck).result()", press_ctrl_c),
        pytest.param("devmem.isolated(stuck)", interrupt_only_the_parent, marks=needs("signals")),
        (
            "pool = devmem.Workers(); f = pool.submit(stuck); pool.shutdown(wait=False); f.result()",
            press_ctrl_c,
        ),
        (
            "import concurrent.futures as f; f.ThreadPoolExecutor().submit(devmem.isolated, stuck).result()",
            press_ctrl_c,
        ),
    ],
)
def test_ctrl_c_ends_the_workers_with_one_traceback(code, send):
    with started(code) as parent:
        worker = int(parent.stdout.readline())
        send(parent.pid)
        _, errors = parent.communicate(timeout=30)
        assert_ends(worker)
    assert parent.returncode == ENDED_BY_CTRL_C
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")


def test_ctrl_c_ends_the_wait_for_calls_at_exit():
    with started("pool = devmem.Workers(); pool.submit(stuck); pool.submit(stuck)") as parent:
        worker = int(parent.stdout.readline())
        press_ctrl_c(parent.pid)
        output, _ = parent.communicate(timeout=30)
        assert_ends(worker)
    assert output == ""  # The second call never ran.


def test_calls_finish_before_the_programs_exit_handlers_run():
    code = """
        import atexit
        pool = devmem.Workers()
        pool.submit(print, "call")
        atexit.register(print, "handler")
    """
    with started(code) as parent:
        assert parent.communicate(timeout=60) == ("call\nhandler\n", "")


def test_ctrl_c_that_the_program_handles_does_not_harm_the_workers():
    code = """
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: None)
        with devmem.Workers() as pool:
            future = pool.submit(time.sleep, 0.2)
            while not future.done():  # From before the worker starts until its call returns.
                os.kill(0, signal.CTRL_C_EVENT if os.name == "nt" else signal.SIGINT)
                time.sleep(0.01)
        print(future.result())
    """
    with started(code) as parent:
        assert parent.communicate(timeout=60) == ("None\n", "")


def test_a_killed_parent_leaves_no_orphan():
    with started("list(devmem.Workers(2).map(stuck, range(2)))") as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        assert set(pids) <= set(family)
        parent.kill()
        for pid in family:
            assert_ends(pid)


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these cannot start a thread at exit")
def test_exit_with_everything_open_keeps_the_code_and_finishes_the_calls(backend, tmp_path):
    code = f"""
        import sys, numpy as np, devmem
        np.save({str(tmp_path / "a.npy")!r}, np.ones((64, 1 << 16)))
        stream = devmem.batches({str(tmp_path / "a.npy")!r}, 8)
        batch = next(stream)
        shared = devmem.share(np.ones(5)).__enter__()
        idle, busy = devmem.Workers(), devmem.Workers(max_tasks=1)
        idle.submit(int).result()
        for index in range(2):
            busy.submit(lambda array, index: print(index, array.sum()), shared, index)
        sys.exit(3)
    """
    cupys_own = "ignore::DeprecationWarning:cupy.typing._types"
    result = python("-X", "dev", "-W", cupys_own, "-c", textwrap.dedent(code))
    assert (result.returncode, result.stdout, result.stderr) == (3, "0 5.0\n1 5.0\n", "")

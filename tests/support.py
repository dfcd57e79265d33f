"""Small helpers that tests share."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import devmem

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).parent.parent
WINDOWS = sys.platform == "win32"
FREE_THREADED = "t" in getattr(sys, "abiflags", "")


def python(*arguments, env=None, cwd=None, timeout=120):
    """Run Python in a fresh process, where a crash or a hang cannot take the suite down."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",  # Not the locale's, which is ASCII once NVRTC 12.1 has compiled a kernel.
        timeout=timeout,
        check=False,
    )


def run(code, **options):
    """Run `code` in a fresh process that must succeed."""
    result = python("-P", "-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def here(offset=0):
    """The caller's ``file:line``, as it ends the paths in messages."""
    frame = sys._getframe(1)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno + offset}"


def held():
    """Live and retained bytes."""
    now = devmem.snapshot()
    return now.live_bytes, now.retained_bytes


def resident():
    """The memory of this process. On Windows that is what it has committed, as the working set can shrink."""
    memory = psutil.Process().memory_info()
    return memory.vms if WINDOWS else memory.rss


def eventually(condition):
    """Whether `condition()` comes true. A driver's own threads may free memory a moment after we ask."""
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


# Options for `Popen`, so that `press_ctrl_c` reaches the program and its children, and nothing else.
OWN_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
_CTRL_C = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""
ENDED_BY_CTRL_C = 0xC000013A if WINDOWS else -signal.SIGINT


def press_ctrl_c(pid):
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C, str(pid)], check=True, **OWN_TERMINAL)
    else:
        os.killpg(pid, signal.SIGINT)

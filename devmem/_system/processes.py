"""Starts a Python process, and names what ended it."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
from typing import Any

if sys.platform == "win32":
    from . import windows

# Windows has exit codes for these. They get the signals' names, so that reports read the same everywhere.
_WINDOWS_ENDINGS = {
    0xC0000005: "SIGSEGV",  # An access violation.
    0xC0000006: "SIGBUS",  # A mapped file could not be read.
    0xC00000FD: "SIGSEGV",  # A stack overflow.
    0xC000013A: "SIGINT",
    0xC0000409: "SIGABRT",
}


def start_python(command: list[str], env: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a command that begins with `sys.executable`. The result's `pid` is that of Python itself.

    On Windows the process also ends if this one is killed. On Linux only the child can ask for that.
    """
    if sys.platform == "win32":
        # In a virtual environment python.exe is a launcher, which starts the real one as its own child. This
        # does what the launcher would do, as multiprocessing does.
        real = sys._base_executable  # type: ignore[attr-defined]
        if not os.path.samefile(real, sys.executable):
            command, env = [real, *command[1:]], {**env, "__PYVENV_LAUNCHER__": sys.executable}
        child = subprocess.Popen(command, env=env, **options)
        windows.end_with_this_process(child.pid)
        return child
    return subprocess.Popen(command, env=env, **options)


def command_line(arguments: list[str]) -> str:
    """As a user would type it on this system."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def ending_of(code: int) -> str | None:
    """The signal that a `Popen.returncode` stands for, or None if the process exited by itself."""
    if sys.platform == "win32":
        return _WINDOWS_ENDINGS.get(code)
    return signal_name(-code) if code < 0 else None

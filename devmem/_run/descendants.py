"""Finds the processes of a run that could use a device, and that have no agent."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .._system.processes import command_line
from .folder import LOCK, PREFIX

_DRIVERS = ("libopencl", "libcuda.so", "opencl.dll", "nvcuda.dll")
_PYTHON_DLLS = ("python2", "python3", "libpypy")
_MONITORS = ("nvidia-smi", "clinfo")  # They load a driver only to ask it questions.
_STARTED_SECONDS = 0.1  # Of CPU time. By then a Python would have started the agent.
_MAX_COMMAND = 100


def suspects_below(pid: int, followed: set[int]) -> dict[int, str]:
    """The command of each descendant that has loaded a driver or runs Python, unless it is `followed`."""
    found = {}
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error, OSError):  # It has ended.
                if child.pid not in followed and (command := _command_if_suspect(child)):
                    found[child.pid] = command[:_MAX_COMMAND] + "..." * (len(command) > _MAX_COMMAND)
    return found


def _command_if_suspect(child: psutil.Process) -> str | None:
    arguments, parent = child.cmdline(), child.parent()
    # Between `fork` and `exec`, a child is still a copy of its parent.
    if not arguments or parent is None or (sys.platform != "win32" and arguments == parent.cmdline()):
        return None
    name = Path(arguments[0]).name.removesuffix(".exe").removesuffix(".EXE")
    is_python = name.startswith(("python", "pypy")) and sum(child.cpu_times()[:2]) >= _STARTED_SECONDS
    if is_python and sys.platform == "win32":  # A virtual environment's python.exe is only a launcher.
        is_python = _has_loaded(child, _PYTHON_DLLS)
    if is_python or (name not in _MONITORS and _has_loaded(child, _DRIVERS)):
        return command_line([name, *arguments[1:]])
    return None


def _started_by(launcher: psutil.Process) -> list[psutil.Process]:
    """The children that it has passed all its arguments to, as a Windows environment's launchers do."""
    arguments = launcher.cmdline()[1:] if sys.platform == "win32" else []
    children = launcher.children() if arguments else []
    return [each for each in children if each.cmdline()[-len(arguments) :] == arguments]


def _has_loaded(process: psutil.Process, libraries: tuple[str, ...]) -> bool:
    maps = process.memory_maps() if hasattr(process, "memory_maps") else ()  # macOS does not tell.
    return any(name in Path(each.path).name.lower() for each in maps for name in libraries)


def folder_of(pid: int) -> Path | None:
    """The folder of the run that a process is part of. Its supervisor keeps a file there open.

    Raises `psutil.Error` if there is no such process, or if it is another user's.
    """
    process = psutil.Process(pid)
    if process.username() != psutil.Process().username():
        raise psutil.AccessDenied(pid)
    while started := _started_by(process):
        process = started[0]
    for each in [process, *process.parents()]:
        with suppress(psutil.AccessDenied):
            paths = [Path(file.path) for file in each.open_files()]
            if locks := [path for path in paths if path.name == LOCK and path.parent.name.startswith(PREFIX)]:
                return locks[0].parent
    return None

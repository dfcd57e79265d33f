"""Runs a program as a child process and reads the records that it saves, so that a report outlives it."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._system.processes import command_line, start_python
from .folder import LOCK, PREFIX, Header, RunFolder

if sys.platform != "win32":
    from . import signals

if TYPE_CHECKING:
    from .record import Record
    from .report import Report

_SITE = Path(__file__).absolute().parent / "agent" / "site"
_MAX_UNFOLLOWED = 5
_SIGNAL_SECONDS = 0.05  # The longest that a signal waits for its handler.


class UsageError(Exception):
    """A mistake on the command line, found before anything starts."""


class Settings(NamedTuple):
    """The flags that change how the program allocates."""

    sanitize: bool
    pool: bool
    limit: str | None

    def environment(self) -> dict[str, str]:
        if self.limit is not None:
            from .._core.sizes import MAX_BYTES, parse_size  # Here, as it loads NumPy.

            try:
                parse_size(self.limit, "--limit", total=MAX_BYTES)
            except ValueError as error:
                raise UsageError(str(error)) from None
        ours = {"DEVMEM_RUN_POOL": "1" * self.pool, "DEVMEM_RUN_LIMIT": self.limit or ""}
        return ours | ({"DEVMEM_SANITIZE": "1"} if self.sanitize else {})


class Program:
    """A script, a folder, a zip application or a module, with its arguments. It must exist."""

    def __init__(self, arguments: list[str], is_module: bool, settings: Settings) -> None:
        self.environment = settings.environment()
        name = arguments[0]
        if is_module:
            first = name.partition(".")[0]
            spec = PathFinder.find_spec(first, [os.getcwd()]) or (first and importlib.util.find_spec(first))
            if not spec:
                raise UsageError(f"cannot find the module {name!r}.")
            self.arguments, self.file, self.folder = ["-m", *arguments], spec.origin or "", os.getcwd()
            return
        self.file = os.path.expanduser(name)
        self.arguments = [self.file, *arguments[1:]]
        main = os.path.join(self.file, "__main__.py") if os.path.isdir(self.file) else self.file
        try:
            if name != "-":
                os.close(os.open(main, os.O_RDONLY))
        except OSError as error:
            raise UsageError(f"cannot read the script {name!r}: {error.strerror}.") from error
        is_package = os.path.isdir(self.file) or self.file.endswith((".pyz", ".zip"))
        self.folder = (
            os.path.abspath(self.file) if is_package else os.path.dirname(os.path.realpath(self.file))
        )


class Supervisor:
    def __init__(self, program: Program) -> None:
        self._folder = RunFolder(tempfile.mkdtemp(prefix=PREFIX))
        self._suspects: dict[int, str] = {}
        started = time.time()
        env = {
            **os.environ,
            **program.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
            "DEVMEM_RUN_FOLDER": str(self._folder.path),
            "DEVMEM_RUN_PYTHON": f"{sys.prefix} {sys.version}",
            "DEVMEM_RUN_SCRIPT_FOLDER": program.folder,
        }
        command = [sys.executable, *_interpreter_options(), *program.arguments]
        if sys.platform == "win32":
            self._child = start_python(command, env)
            for number in (signal.SIGINT, signal.SIGBREAK):  # The console gives these to the program too.
                signal.signal(number, signal.SIG_IGN)
        else:
            self._forwarder = signals.Forwarder(self._remove_folder)
            # A launcher such as mpirun may have passed descriptors that the program needs.
            self._child = start_python(command, env, close_fds=False, preexec_fn=signals.die_with_parent())
            self._forwarder.forward_to(self._child.send_signal)
        self.pid = self._child.pid
        self._header = Header(
            command=command_line(program.arguments), pid=self.pid, started=started, unfollowed=[]
        )
        self._folder.write_header(self._header)
        self._lock_file = (self._folder.path / LOCK).open("x")  # `devmem show --pid` finds the folder by it.

    def wait(self) -> int:
        """The program's exit code, or its signal's number made negative."""
        # Python runs a signal's handler only when the main thread wakes, and a signal that lands on another
        # thread does not wake it. So the endless wait is left to a thread of its own.
        waiter = threading.Thread(target=self._child.wait, daemon=True)
        waiter.start()
        while waiter.is_alive():
            waiter.join(_SIGNAL_SECONDS)
        return self._child.wait()

    def look_for_children(self) -> None:
        """Note those that have no agent."""
        from .descendants import suspects_below  # Here, as psutil would delay the program's start.

        self._suspects |= suspects_below(self.pid, self._folder.followed())
        self._list_unfollowed()

    def _list_unfollowed(self) -> None:
        followed = self._folder.followed() if self._suspects else set()
        self._suspects = {pid: command for pid, command in self._suspects.items() if pid not in followed}
        commands = list(dict.fromkeys(self._suspects.values()))[:_MAX_UNFOLLOWED]
        if commands != self._header["unfollowed"]:
            self._header["unfollowed"] = commands
            self._folder.write_header(self._header)

    def records(self) -> list[Record]:
        return list(self._folder.records(self._header).values())

    def report(self) -> Report:
        self._list_unfollowed()
        return self._folder.report(self._header, self._child.returncode)

    def close(self) -> None:
        self._lock_file.close()
        self._remove_folder()
        if sys.platform != "win32":
            self._forwarder.close()

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder.path, ignore_errors=True)


def _interpreter_options() -> list[str]:
    """Those that this Python was started with, such as -O in ``python -O -m devmem run``."""
    if sys.flags.ignore_environment or sys.flags.no_site:  # With those, the program could not be followed.
        return []
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and re.fullmatch(r"-[A-Za-z]*[cm]", options[-1]):
        options[-1] = options[-1][:-1]
    return [each for each in options if each != "-"]

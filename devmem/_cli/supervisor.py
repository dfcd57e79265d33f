"""Runs a program as a child process and reads the states that it saves, so that a report outlives it."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._reports.model import empty_process
from .._reports.runs import assemble
from .outputs import UsageError

if sys.platform != "win32":
    from . import signals

if TYPE_CHECKING:
    from .._reports.model import Process
    from .._reports.runs import Report

_SITE = Path(__file__).parent.parent / "_agent" / "site"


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
        self._command = shlex.join(program.arguments)
        self._folder = tempfile.mkdtemp(prefix="devmem-run-")
        self._started = time.time()
        env = {
            **os.environ,
            **program.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
            "DEVMEM_RUN_FOLDER": self._folder,
            "DEVMEM_RUN_PYTHON": f"{sys.prefix} {sys.version}",
            "DEVMEM_RUN_SCRIPT_FOLDER": program.folder,
        }
        command = [sys.executable, *_interpreter_options(), *program.arguments]
        if sys.platform == "win32":
            self._child = subprocess.Popen(command, env=env)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # The console gives Ctrl-C to the program too.
        else:
            self._forwarder = signals.Forwarder(self._remove_folder)
            # A launcher such as mpirun may have passed descriptors that the program needs.
            self._child = subprocess.Popen(
                command, env=env, close_fds=False, preexec_fn=signals.die_with_parent()
            )
            self._forwarder.forward_to(self._child.send_signal)
        self.pid = self._child.pid

    def wait(self) -> int:
        """The program's exit code, or its signal's number made negative."""
        return self._child.wait()

    def report(self) -> Report:
        code = self._child.returncode
        processes: list[Process] = []
        for file in Path(self._folder).glob("*.json"):
            with suppress(OSError, ValueError):  # The disk was full.
                processes.append(json.loads(file.read_bytes()))
        processes.sort(key=lambda each: (each["pid"] != self.pid, each["started"]))
        if not processes or processes[0]["pid"] != self.pid:
            processes.insert(0, empty_process(self.pid, "main", self._started))
        ending = None
        if code is not None and code < 0:
            ending = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return assemble(self._command, processes, finished=code is not None, ending=ending)

    def close(self) -> None:
        self._remove_folder()
        if sys.platform != "win32":
            self._forwarder.close()

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _interpreter_options() -> list[str]:
    """Those that this Python was started with, such as -O in ``python -O -m devmem run``."""
    if sys.flags.ignore_environment or sys.flags.no_site:  # With those, the program could not be followed.
        return []
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and re.fullmatch(r"-[A-Za-z]*[cm]", options[-1]):
        options[-1] = options[-1][:-1]
    return [each for each in options if each != "-"]

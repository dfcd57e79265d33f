"""``devmem run``."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from .._native.sites import printable
from .._run.judge.warning import GrowthWarning
from .._run.report import has_corruption, has_leaks
from .._run.show.page import render_page
from .._run.show.text import render_text
from .._run.supervisor import Program, Supervisor, UsageError
from .outputs import Output

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .._run.report import Report

# The usual seconds between looks for children, for growth, and between two versions of a file.
_CHILDREN_SECONDS, _GROWTH_SECONDS, _FILE_SECONDS = 0.05, 0.25, 0.5
_SHARE = 20  # Each of those tasks takes at most one part in this many of the time.


def run(program: Program, html: str | None, as_json: str | None, strict: bool) -> int:
    page = None if html is None else Output("--html", html, [program.file])
    data = None if as_json is None else Output("--json", as_json, [program.file])
    if page is not None and data is not None and page.path(0) == data.path(0):
        raise UsageError("--html and --json name the same file.")
    files = [
        (file, render) for file, render in [(data, _render_json), (page, render_page)] if file is not None
    ]
    with closing(Supervisor(program)) as supervisor:
        code = _wait(supervisor, files)
        report = supervisor.report()
        run = report["run"]
        text, failed = render_text(report), has_corruption(run) or (strict and has_leaks(run))
        try:
            for file, render in files:
                file.write(supervisor.pid, render(report))
        except OSError as error:
            text, failed = f"{text}\ndevmem run: cannot write the report: {error}", True
        _say(f"\n{text}")
    if sys.platform == "win32":
        code -= (code >> 31) << 32  # A crash's code has 32 bits, and `sys.exit` takes those only as negative.
    elif code < 0:
        from .._run.signals import die_by

        die_by(-code)
    return code or int(failed)


def _render_json(report: Report) -> str:
    return json.dumps(report, indent=2) + "\n"


def _say(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:  # The terminal or the reader has gone. Failing again at exit would change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _wait(supervisor: Supervisor, files: Sequence[tuple[Output, Callable[[Report], str]]]) -> int:
    """Wait for the program. Meanwhile look for its children and for growth, and keep the files current."""
    ended, warning = threading.Event(), GrowthWarning()

    def warn_of_growth() -> None:
        if line := warning.look(supervisor.records()):
            _say(printable(line))
            del tasks[warn_of_growth]

    def keeping_current(file: Output, render: Callable[[Report], str]) -> Callable[[], None]:
        def write() -> None:
            with suppress(OSError):  # If that lasts, the final write says so.
                file.write(supervisor.pid, render(supervisor.report()))

        return write

    tasks = {supervisor.look_for_children: _CHILDREN_SECONDS, warn_of_growth: _GROWTH_SECONDS}
    tasks |= {
        keeping_current(*each): _FILE_SECONDS for each in files if not each[0].is_stream(supervisor.pid)
    }

    def work() -> None:
        due = dict.fromkeys(tasks, 0.0)
        while not ended.wait(_CHILDREN_SECONDS / 2):
            for task, pause in list(tasks.items()):
                if time.monotonic() >= due[task] and not ended.is_set():
                    began = time.thread_time()
                    task()
                    cost = time.thread_time() - began
                    # The first time also loads modules.
                    due[task] = time.monotonic() + max(pause, _SHARE * cost if due[task] else 0)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        return supervisor.wait()
    finally:
        ended.set()
        worker.join()

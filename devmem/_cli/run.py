"""``devmem run``."""

from __future__ import annotations

import json
import sys
import threading
from contextlib import closing, suppress

from .._reports.page import render_page
from .._reports.runs import has_corruption, has_leaks
from .._reports.text import render_text
from .outputs import Output, UsageError
from .supervisor import Program, Supervisor

_UPDATE_SECONDS = 0.5


def run(program: Program, html: str | None, as_json: str | None, strict: bool) -> int:
    page = None if html is None else Output("--html", html, [program.file])
    data = None if as_json is None else Output("--json", as_json, [program.file])
    if page is not None and data is not None and page.path(0) == data.path(0):
        raise UsageError("--html and --json name the same file.")
    with closing(Supervisor(program)) as supervisor:
        code = _wait(supervisor, data)
        report = supervisor.report()
        text, failed = render_text(report), has_corruption(report) or (strict and has_leaks(report))
        try:
            if data is not None:
                data.write(supervisor.pid, json.dumps(report, indent=2) + "\n")
            if page is not None:
                page.write(supervisor.pid, render_page(report))
        except OSError as error:
            text, failed = f"{text}\ndevmem run: cannot write the report: {error}", True
        with suppress(OSError):  # After SIGHUP the terminal has gone.
            print(f"\n{text}", file=sys.stderr, flush=True)
    if code < 0 and sys.platform != "win32":
        from .signals import die_by

        die_by(-code)
    return code or int(failed)


def _wait(supervisor: Supervisor, data: Output | None) -> int:
    """Wait for the program, and keep the JSON current meanwhile."""
    if data is None or data.is_stream(supervisor.pid):
        return supervisor.wait()
    ended = threading.Event()

    def keep_current() -> None:
        while not ended.is_set():
            with suppress(OSError):  # If that lasts, the final write says so.
                data.write(supervisor.pid, json.dumps(supervisor.report(), indent=2) + "\n")
            ended.wait(_UPDATE_SECONDS)

    writer = threading.Thread(target=keep_current)
    writer.start()
    try:
        return supervisor.wait()
    finally:
        ended.set()
        writer.join()

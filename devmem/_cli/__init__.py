"""The ``devmem`` command: parses and dispatches."""

from __future__ import annotations

import argparse
import os
import sys
from typing import NoReturn

from .._run.supervisor import Program, Settings, UsageError
from .._system.files import is_closed_pipe
from .run import run
from .show import show


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(arguments: list[str] | None = None) -> int:
    try:
        code = _dispatch(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        if not is_closed_pipe(error):  # Its reader has had enough, as `head` does.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends.
        return 0
    return code


def _dispatch(arguments: list[str] | None) -> int:
    parser = _Parser(prog="devmem", description="See who uses device memory.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{info,run,show}")
    listing = commands.add_parser("info", help="list the devices", allow_abbrev=False)
    listing.add_argument("--json", action="store_true", help="print JSON")
    running = commands.add_parser(
        "run",
        help="run a script and report which lines hold device memory",
        usage="devmem run [options] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    running.add_argument("--html", metavar="FILE", help="also write a page with charts, and keep it current")
    running.add_argument("--json", metavar="FILE", help="also write the report as JSON, and keep it current")
    running.add_argument("--fail-on-leak", action="store_true", help="exit with 1 if there is a leak")
    running.add_argument("--sanitize", action="store_true", help="find kernels' writes outside their buffers")
    running.add_argument("--pool", action="store_true", help="serve the script's arrays from devmem's pool")
    running.add_argument("--limit", metavar="SIZE", help="refuse what would take a device past SIZE")
    running.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    running.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    showing = commands.add_parser("show", help="print saved reports, or a running job's", allow_abbrev=False)
    showing.add_argument(
        "files", metavar="FILE", nargs="*", help="the JSON of a run, or of each of its ranks"
    )
    showing.add_argument("--pid", type=int, help="show the present report of a job under devmem run")
    showing.add_argument("--html", metavar="FILE", help="also write a page with charts")
    options = parser.parse_args(arguments)
    if options.command == "info":
        from .info import info  # Only this command needs NumPy.

        return info(as_json=options.json)
    if options.command == "show":
        try:
            if bool(options.files) == (options.pid is not None):
                raise UsageError("name the files to show, or else a job with --pid.")
            return show(options.files, options.pid, options.html)
        except UsageError as error:
            showing.error(str(error))
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        running.error("name a script, or a module with -m.")
    try:
        settings = Settings(options.sanitize, options.pool, options.limit)
        return run(
            Program(program, options.module, settings), options.html, options.json, options.fail_on_leak
        )
    except UsageError as error:
        running.error(str(error))

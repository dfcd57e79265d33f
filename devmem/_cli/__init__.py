"""The ``devmem`` command: parses and dispatches."""

from __future__ import annotations

import argparse
from typing import NoReturn

from .info import info
from .run import UsageError, run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(arguments: list[str] | None = None) -> int:
    parser = _Parser(prog="devmem", description="See who uses device memory.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{info,run}")
    listing = commands.add_parser("info", help="list the devices", allow_abbrev=False)
    listing.add_argument("--json", action="store_true", help="print JSON")
    running = commands.add_parser(
        "run",
        help="run a script and report which lines hold device memory",
        usage="devmem run [--html FILE] [--json FILE] [--fail-on-leak] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    running.add_argument("--html", metavar="FILE", help="also write a page with charts")
    running.add_argument("--json", metavar="FILE", help="also write the final snapshot")
    running.add_argument("--fail-on-leak", action="store_true", help="exit with 1 if there is a leak")
    running.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    running.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    options = parser.parse_args(arguments)
    if options.command == "info":
        return info(as_json=options.json)
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        running.error("name a script, or a module with -m.")
    try:
        return run(program, options.module, options.html, options.json, options.fail_on_leak)
    except UsageError as error:
        running.error(str(error))

"""``devmem run``."""

from __future__ import annotations

import json
import os
import shlex
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .._core import leaks
from .._core.ledger import ledger
from .._diagnostics.findings import gather
from .._diagnostics.page import render_page
from .._diagnostics.recording import Recording
from .._install import install
from .program import Program, UsageError

if TYPE_CHECKING:
    from .._diagnostics.growth import Line

__all__ = ["UsageError", "run"]


def run(arguments: list[str], is_module: bool, html: str | None, as_json: str | None, strict: bool) -> int:
    install()
    program = Program(arguments, is_module)
    page, data = _output("--html", html, program), _output("--json", as_json, program)
    if page is not None and page == data:
        raise UsageError("--html and --json name the same file.")
    leaked: Counter[Line] = Counter()
    leaks.listeners.append(lambda lease: leaked.update([lease.place.key]))
    recording, process, stderr = Recording(), os.getpid(), os.dup(2)
    if page is not None:
        threading.Thread(
            target=_keep_sampling, args=(recording,), name="devmem timeline", daemon=True
        ).start()

    def finish(ending: BaseException | None) -> bool:
        """Report, and say whether the run fails for it. A forked child of the script reports nothing."""
        if os.getpid() != process:
            return False
        recording.stop()
        findings = gather(shlex.join(["-m"] * is_module + arguments), recording, leaked, ending)
        failed = strict and bool(findings.problems())
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        # Not sys.stderr, which the script may have closed or replaced.
        with open(stderr, "w", errors="backslashreplace", closefd=False) as screen:
            print(f"\n{findings}", file=screen)
            try:
                if data is not None:
                    data.write_text(json.dumps(findings.final.to_dict(), indent=2) + "\n")
                if page is not None:
                    page.write_text(render_page(findings), encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                print(f"devmem run: cannot write the report: {error}", file=screen)
                failed = True
        return failed

    def on_terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            finish(None)
        finally:
            signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_terminate)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: _restore_terminate(on_terminate))
    ending = program.run()
    failed = finish(ending)
    if ending is None or (isinstance(ending, SystemExit) and ending.code in (None, 0)):
        return int(failed)
    if isinstance(ending, (SystemExit, KeyboardInterrupt)):
        sys.excepthook = lambda *_: None  # It is printed; the interpreter only has to end as it would.
        raise ending
    return 1


def _restore_terminate(ours: object) -> None:
    # A Python handler cannot run while a child is stuck in C, and terminate() must still end it.
    if signal.getsignal(signal.SIGTERM) is ours:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _keep_sampling(recording: Recording) -> None:
    while ledger.observer is not None:
        recording.sample()
        time.sleep(0.05)


def _output(flag: str, name: str | None, program: Program) -> Path | None:
    """Check that a file can be written, without changing it."""
    if name is None:
        return None
    path = Path(name).expanduser().absolute()
    if program.is_file(path) or path.suffix == ".py":
        raise UsageError(f"{flag} needs a file name of its own, and would overwrite {name!r}.")
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"cannot write {flag} {name!r}: {error.strerror}.") from error
    if not existed:
        path.unlink()
    return path

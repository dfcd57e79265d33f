"""``devmem show``."""

from __future__ import annotations

import io
import os
import sys
from typing import TYPE_CHECKING

from .._core.units import format_bytes
from .._native.sites import printable
from .._run.folder import RunFolder
from .._run.judge.combining import combine
from .._run.report import NotAReportError, parse
from .._run.show.page import render_page
from .._run.show.text import render_text
from .._run.supervisor import UsageError
from .outputs import Output

if TYPE_CHECKING:
    from .._run.report import Report

_MAX_BYTES = 256 << 20


def show(names: list[str], pid: int | None, html: str | None) -> int:
    names = list(dict.fromkeys(map(os.path.expanduser, names)))
    file = None if html is None else Output("--html", html, names)
    reports = {name: _read(name) for name in names} if pid is None else {"": _report_of_job(pid)}
    try:
        text, page = _render(reports, with_page=file is not None)
    except Exception as error:
        raise _damage_in(reports) or error from None
    if file is not None:
        try:
            file.write(os.getpid(), page)
        except OSError as error:
            raise UsageError(f"cannot write --html {html!r}: {error.strerror}.") from error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text)
    return 0


def _render(reports: dict[str, Report], *, with_page: bool) -> tuple[str, str]:
    report = combine(reports)
    return render_text(report), render_page(report) if with_page else ""


def _damage_in(reports: dict[str, Report]) -> UsageError | None:
    """Showing a report reads every part of it, so that is also the check that each is of the right type."""
    for name, report in reports.items():
        try:
            _render({name: report}, with_page=True)
            _render({"one": report, "other": report}, with_page=True)
        except Exception as error:
            return _damaged(name, error)
    return None


def _damaged(name: str, error: Exception) -> UsageError:
    return UsageError(f"cannot show {name!r}: it is damaged ({printable(repr(error))[:200]}).")


def _read(name: str) -> Report:
    try:
        with open(name, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none.
            data = b"" if size > _MAX_BYTES else file.read((size or _MAX_BYTES) + 1)
        if max(size, len(data)) > _MAX_BYTES:
            raise NotAReportError(f"it is larger than {format_bytes(_MAX_BYTES)}, which no report is")
        return parse(data)
    except OSError as error:
        raise UsageError(f"cannot read {name!r}: {error.strerror}.") from error
    except NotAReportError as error:
        raise UsageError(f"cannot show {name!r}: {printable(str(error))}.") from error
    except Exception as error:
        raise _damaged(name, error) from error


def _report_of_job(pid: int) -> Report:
    import psutil

    from .._run.descendants import folder_of

    try:
        if (path := folder_of(pid)) is None:
            raise UsageError(f"process {pid} is not running under devmem run.")
        folder = RunFolder(path)
        return folder.report(folder.read_header(), None)
    except psutil.AccessDenied:
        raise UsageError(f"process {pid} is another user's.") from None
    except (psutil.Error, ValueError, OverflowError):
        raise UsageError(f"there is no process {pid}.") from None
    except OSError:
        raise UsageError(f"the job of process {pid} has just ended.") from None

"""What a report holds, and reading a saved one. Its JSON is format 1, which `docs/json.md` describes.

Keys that are not required are missing from the files of earlier versions.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from .._core.units import format_bytes, plural
from .._diagnostics.figures import FORMAT

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from .record import Line

Report = dict[str, Any]  # The snapshot of the main process, and the key "run".

# Most serious first.
KINDS = (
    "misuse", "corruption", "out_of_memory", "crash", "growth", "unclosed", "cycle", "backlog", "contexts",
    "untracked_growth", "library_cache", "pinned",
)  # fmt: skip
_LEAKS = frozenset({"growth", "unclosed"})


class Finding(TypedDict):
    kind: str
    text: str  # What happened, the cause, and the fix, in three lines. More may follow.
    file: str | None
    line: int | None
    bytes: int
    device: str | None
    pid: int
    includes: NotRequired[list[str]]  # The kinds of the findings with the same cause that it stands for too.


class Row(TypedDict):
    """One source line."""

    where: str
    source: str
    labels: list[str]
    held: int  # At the end.
    count: int
    most: int
    at_peak: NotRequired[int]
    allocations: int
    rate: float  # Bytes per allocation, if it rose.
    trend: str  # "keeps growing", "rose to the end", "rose" or "".
    leaked: int  # Buffers that a finalizer reclaimed.
    callers: list[str]
    holders: list[str]


class DeviceSummary(TypedDict):
    id: str
    name: str
    total_bytes: int
    text: str


class Process(TypedDict):
    pid: int
    name: str
    started: float  # Seconds since 1970.
    finished: bool
    error: str | None  # The class of the exception that ended it.
    allocations: int
    peak_bytes: int
    contexts_made: int
    devices: list[DeviceSummary]
    notes: list[str]
    lines: list[Row]


class NotAReportError(ValueError):
    """Its message gives the reason."""


def finding(kind: str, lines: Iterable[str], place: Line | None, nbytes: int, device: str | None) -> Finding:
    """Its `pid` is filled in once its process has been judged."""
    file, line = (None, None) if place is None else place[:2]
    text = "\n".join(lines)
    return Finding(
        kind=kind, text=text, file=file, line=line, bytes=nbytes, device=device, pid=0, includes=[]
    )


def absorb(cause: Finding, symptom: Finding, text: str = "") -> None:
    """Let one finding stand for another with the same cause. `text` is what it then says of that one."""
    kinds = [*cause.get("includes", []), symptom["kind"], *symptom.get("includes", [])]
    cause["includes"] = [kind for kind in dict.fromkeys(kinds) if kind != cause["kind"]]
    cause["text"] += text and f"\n{text}"


def by_seriousness(findings: Sequence[Finding]) -> list[Finding]:
    """A kind that a later version adds comes last."""
    ranks = {kind: rank for rank, kind in enumerate(KINDS)}
    return sorted(findings, key=lambda each: (ranks.get(each["kind"], len(KINDS)), -each["bytes"]))


def _kinds_in(run: dict[str, Any]) -> set[str]:
    return {kind for each in run["findings"] for kind in (each["kind"], *each.get("includes", ()))}


def has_leaks(run: dict[str, Any]) -> bool:
    return bool(_kinds_in(run) & _LEAKS)


def has_corruption(run: dict[str, Any]) -> bool:
    return "corruption" in _kinds_in(run)


def parse(data: bytes) -> Report:
    """Raises `NotAReportError`. A wrong type deeper down shows when the report is rendered."""
    try:
        report = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise NotAReportError(f"it is not whole JSON ({error})") from None
    if not isinstance(report, dict) or not {"format", "live_bytes", "sites"} <= report.keys():
        raise NotAReportError("it is not a report of devmem run")
    if report["format"] != FORMAT:
        raise NotAReportError(f"it has format {report['format']!r}, and this devmem reads format {FORMAT}")
    run = report["run"] if "run" in report else _run_of(report)
    return {
        **report,
        "run": {"peak": {"bytes": 0, "lines": [], "stacks": []}, "unchecked": [], "doubts": [], **run},
    }


def _run_of(snapshot: Report) -> dict[str, Any]:
    """Version 0.1 saved only the last snapshot. Its allocations are not known, and so there is no verdict."""
    process = Process(
        pid=0, name="", started=0.0, finished=False, error=None, allocations=0,
        peak_bytes=snapshot["peak_bytes"], contexts_made=0, devices=[], notes=[], lines=[],
    )  # fmt: skip
    for site in snapshot["sites"]:
        held = site["live_bytes"] + site["retained_bytes"]
        process["lines"].append(
            Row(
                where=f"{site['file']}:{site['line']} in {site['function']}", source="",
                labels=[site["label"]] if site["label"] else [], held=held, count=site["live_count"],
                most=held, allocations=0, rate=0.0, trend="", leaked=0, callers=[], holders=[],
            )
        )  # fmt: skip
    for name, device in snapshot["devices"].items():
        held = device["live_bytes"] + device["retained_bytes"] + device["external_bytes"]
        text = f"{format_bytes(held)} held, {format_bytes(device['cached_bytes'])} cached by devmem"
        process["devices"].append({"id": name, "name": "", "total_bytes": 0, "text": text})
    if snapshot["leaked_count"]:
        process["notes"].append(f"{plural(snapshot['leaked_count'], 'buffer')} leaked to a finalizer.")
    return {
        "command": "", "finished": True, "ending": None, "started": 0.0, "allocations": None,
        "peak_bytes": snapshot["peak_bytes"], "findings": [], "timeline": [], "failures": [],
        "processes": [process],
    }  # fmt: skip

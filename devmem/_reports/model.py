"""What a report holds. These are plain JSON values, as they pass between processes and into files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from collections.abc import Sequence

    from .._diagnostics.timeline import Point

# Most serious first.
KINDS = (
    "out_of_memory", "corruption", "growth", "unclosed", "cycle", "contexts", "untracked_growth",
    "library_cache", "pinned",
)  # fmt: skip
LEAKS = ("growth", "unclosed")


class Finding(TypedDict):
    kind: str
    text: str  # What happened, the evidence, and the fix, in three lines. More may follow.
    file: str | None
    line: int | None
    bytes: int
    device: str | None
    pid: int


class Row(TypedDict):
    """One source line."""

    where: str
    source: str
    labels: list[str]
    held: int  # At the end.
    count: int
    most: int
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
    """The state of one process."""

    pid: int
    name: str
    started: float  # Seconds since 1970.
    finished: bool
    error: str | None  # The class of the exception that ended it.
    allocations: int
    peak_bytes: int
    contexts_made: int
    snapshot: dict[str, Any] | None
    devices: list[DeviceSummary]
    notes: list[str]
    findings: list[Finding]
    lines: list[Row]
    timeline: list[Point]
    failures: list[float]  # When allocations failed, in seconds from the start.


def empty_process(pid: int, name: str, started: float) -> Process:
    return Process(
        pid=pid, name=name, started=started, finished=False, error=None, allocations=0, peak_bytes=0,
        contexts_made=0, snapshot=None, devices=[], notes=[], findings=[], lines=[], timeline=[], failures=[],
    )  # fmt: skip


def finding(
    kind: str, lines: Sequence[str], place: tuple[str, int, str] | None, nbytes: int, device: str | None
) -> Finding:
    file, line = (None, None) if place is None else place[:2]
    text = "\n".join(lines)
    return Finding(kind=kind, text=text, file=file, line=line, bytes=nbytes, device=device, pid=os.getpid())


def by_seriousness(findings: Sequence[Finding]) -> list[Finding]:
    """A kind that a later version adds comes last."""
    ranks = {kind: rank for rank, kind in enumerate(KINDS)}
    return sorted(findings, key=lambda each: (ranks.get(each["kind"], len(KINDS)), -each["bytes"]))

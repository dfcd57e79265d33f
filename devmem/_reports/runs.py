"""One report from the states of a run's processes, and saved reports read back."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from .._core.units import format_bytes, plural
from .._diagnostics.figures import FIGURES, FORMAT
from .._diagnostics.timeline import Point, Timeline
from .model import LEAKS, Row, by_seriousness, empty_process

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from .model import Finding, Process

Report = dict[str, Any]  # The snapshot of the main process, and the key "run".

_ONLY_IN_THE_RUN = ("snapshot", "findings", "timeline", "failures")


class NotAReportError(ValueError):
    """Its message gives the reason."""


def assemble(command: str, processes: list[Process], *, finished: bool, ending: str | None) -> Report:
    """The first of `processes` is the main one."""
    main, start = processes[0], min(each["started"] for each in processes)
    findings = [
        _prefixed(each, f"in process {process['pid']} ({process['name']})") if process is not main else each
        for process in processes
        for each in process["findings"]
    ]
    empty: Report = {
        "format": FORMAT,
        **dict.fromkeys(FIGURES, 0),
        "untracked_bytes": None,
        "sites": [],
        "devices": {},
    }
    run = {
        "command": command,
        "finished": finished,
        "ending": ending,
        **_totals(processes, start, findings),
        "processes": [
            {key: value for key, value in each.items() if key not in _ONLY_IN_THE_RUN} for each in processes
        ],
    }
    return {**(main["snapshot"] or empty), "run": run}


def _totals(parts: Collection[Mapping[str, Any]], start: float, findings: list[Finding]) -> dict[str, Any]:
    """The figures of a run's processes, or of several ranks' runs, together. Times count from `start`."""
    timeline = _sum_timelines([(each["started"] - start, each["timeline"]) for each in parts])
    counts = [each["allocations"] for each in parts]
    return {
        "started": start,
        "allocations": None if None in counts else sum(counts),
        "peak_bytes": max([*[each["peak_bytes"] for each in parts], *[point["live"] for point in timeline]]),
        "findings": by_seriousness(findings),
        "timeline": timeline,
        "failures": sorted(at + each["started"] - start for each in parts for at in each["failures"]),
    }


def _prefixed(found: Finding, where: str) -> Finding:
    return {**found, "text": f"{where}, {found['text']}"}


def _sum_timelines(timelines: list[tuple[float, list[Point]]]) -> list[Point]:
    """Each timeline comes with its start. A process counts from its first point to its last."""
    timelines = [(start, points) for start, points in timelines if points]
    if len(timelines) == 1 and not timelines[0][0]:
        return timelines[0][1]
    events = sorted(
        (start + point["seconds"], index, number)
        for index, (start, points) in enumerate(timelines)
        for number, point in enumerate(points)
    )
    total, current = Timeline(), {}
    for seconds, index, number in events:
        points = timelines[index][1]
        point = current[index] = points[number]
        lines: dict[str, int] = {}
        for each in current.values():
            for where, nbytes in each["lines"].items():
                lines[where] = lines.get(where, 0) + nbytes
        live = sum(each["live"] for each in current.values())
        total.add(
            Point(
                seconds=round(seconds, 4),
                live=live,
                cached=sum(each["cached"] for each in current.values()),
                untracked=sum(each["untracked"] for each in current.values()),
                pinned=sum(each["pinned"] for each in current.values()),
                peak=live - point["live"] + point["peak"],
                lines=lines,
            )
        )
        if number == len(points) - 1:
            del current[index]
    return total.points


def has_leaks(report: Report) -> bool:
    return any(each["kind"] in LEAKS for each in report["run"]["findings"])


def has_corruption(report: Report) -> bool:
    return any(each["kind"] == "corruption" for each in report["run"]["findings"])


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
    return report if "run" in report else _with_run(report)


def _with_run(snapshot: Report) -> Report:
    """Version 0.1 saved only the last snapshot."""
    process = empty_process(0, "", 0.0)
    process["snapshot"], process["peak_bytes"] = snapshot, snapshot["peak_bytes"]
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
    report = assemble("", [process], finished=True, ending=None)
    report["run"]["allocations"] = None  # It is not known, and so there is no verdict.
    return report


def combine(reports: dict[str, Report]) -> Report:
    """Several ranks' reports as one. Each comes with the name of its file."""
    runs = {name: report["run"] for name, report in reports.items()}
    first = next(iter(reports.values()))
    if len(runs) == 1:
        return first
    start = min([run["started"] for run in runs.values() if run["started"]], default=0.0)
    findings = [_prefixed(each, f"in {name}") for name, run in runs.items() for each in run["findings"]]
    run = {
        "command": first["run"]["command"],
        "finished": all(run["finished"] for run in runs.values()),
        "ending": next((run["ending"] for run in runs.values() if run["ending"]), None),
        **_totals(runs.values(), start, findings),
        "processes": [
            {**each, "name": f"{each['name']} in {name}"}
            for name, run in runs.items()
            for each in run["processes"]
        ],
    }
    return {**first, "run": run}

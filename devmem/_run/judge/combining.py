"""One report from the processes of a run, or from the reports of several ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._core.units import plural
from ..._diagnostics.figures import FIGURES, FORMAT
from ..._native.sites import describe
from ..report import Finding, Report, absorb, by_seriousness
from ..timeline import sum_timelines

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..record import Line
    from .process import Verdict

_NAMES_SHOWN, _MAX_REMARKS = 8, 50


def assemble(
    command: str,
    verdicts: Sequence[Verdict],
    *,
    finished: bool,
    ending: str | None = None,
    unfollowed: Sequence[str] = (),
) -> Report:
    """The first verdict is the main process's. `unfollowed` are the commands of children that have none."""
    parts = [
        (
            "" if each is verdicts[0] else f"in process {each.process['pid']} ({each.process['name']})",
            _run_of(each, finished),
        )
        for each in verdicts
    ]
    run = {"command": command, "finished": finished, "ending": ending, **_totals(parts)}
    run["processes"] = [each.process for each in verdicts]
    run["unchecked"] += [
        f"devmem could not follow the child process `{each}`. It follows only this Python, and not after "
        "-I, -E or -S, or a shell script that replaces the environment"
        for each in unfollowed
    ]
    empty: Report = {
        "format": FORMAT,
        **dict.fromkeys(FIGURES, 0),
        "untracked_bytes": None,
        "sites": [],
        "devices": {},
    }
    return {**(verdicts[0].record["snapshot"] or empty), "run": run}


def _run_of(verdict: Verdict, is_over: bool) -> dict[str, Any]:
    """One process, with the keys that a whole run has."""
    record, peak = verdict.record, verdict.record["peak"]
    return {
        "started": record["started"],
        "allocations": verdict.process["allocations"],
        "peak_bytes": record["peak_bytes"],
        "peak": {
            "bytes": peak["nbytes"],
            "pid": record["pid"],
            "lines": [{**_named(line), "bytes": nbytes} for line, nbytes in peak["lines"]],
            "stacks": [{"calls": [*map(_named, calls)], "bytes": nbytes} for calls, nbytes in peak["stacks"]],
        },
        "findings": verdict.findings,
        "unchecked": verdict.unchecked if is_over else list(record["gaps"]),
        "doubts": verdict.doubts,
        "timeline": [
            each | {"lines": {describe(where): nbytes for where, nbytes in each["lines"].items()}}
            for each in record["timeline"]
        ],
        "failures": record["failures"],
    }


def _named(line: Line) -> dict[str, object]:
    return dict(zip(("file", "line", "function"), line, strict=True))


def combine(reports: dict[str, Report]) -> Report:
    """Several ranks' reports as one. Each comes with the name of its file."""
    runs = {name: report["run"] for name, report in reports.items()}
    first = next(iter(reports.values()))
    if len(runs) == 1:
        return first
    run = {
        "command": first["run"]["command"],
        "finished": all(run["finished"] for run in runs.values()),
        "ending": next((run["ending"] for run in runs.values() if run["ending"]), None),
        **_totals([(f"in {name}", run) for name, run in runs.items()]),
        "processes": [
            {**each, "name": f"{each['name']} in {name}"}
            for name, run in runs.items()
            for each in run["processes"]
        ],
    }
    return {**first, "run": run}


def _totals(parts: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Each part comes with the words that say where it ran. Times count from the earliest start."""
    runs = [run for _, run in parts]
    start = min([run["started"] for run in runs if run["started"]], default=0.0)
    timeline = sum_timelines([(run["started"] - start, run["timeline"]) for run in runs])
    counts = [run["allocations"] for run in runs]

    def remarks(key: str) -> list[str]:
        return [_prefixed(where, text) for where, run in parts for text in run[key]][:_MAX_REMARKS]

    return {
        "started": start,
        "allocations": None if None in counts else sum(counts),
        "peak_bytes": max([*[run["peak_bytes"] for run in runs], *[point["peak"] for point in timeline]]),
        # Processes do not peak together, so this is the highest of one.
        "peak": max([run["peak"] for run in runs], key=lambda peak: peak["bytes"]),
        "findings": _merged([(where, each) for where, run in parts for each in run["findings"]]),
        "unchecked": remarks("unchecked"),
        "doubts": remarks("doubts"),
        "timeline": timeline,
        "failures": sorted(at + run["started"] - start for run in runs for at in run["failures"]),
    }


def _prefixed(where: str, text: str) -> str:
    return f"{where}, {text}" if where else text


def _merged(findings: list[tuple[str, Finding]]) -> list[Finding]:
    """The same finding in several processes is one. The largest stands for the others."""
    alike: dict[object, list[tuple[str, Finding]]] = {}
    seen: dict[object, int] = {}
    for where, each in sorted(findings, key=lambda item: -item[1]["bytes"]):
        key = (each["kind"], each["file"], each["line"])
        seen[where, key] = count = seen.get((where, key), 0) + 1  # One process's findings all differ.
        alike.setdefault((key, count), []).append((where, each))
    merged = []
    for (where, first), *others in alike.values():
        merged.append(first | {"text": _prefixed(where, first["text"])})
        for _, each in others:
            absorb(merged[-1], each)
        if others:
            places = [place or "in the main process" for place, _ in others]
            more = f", and in {plural(len(places) - _NAMES_SHOWN, 'other')}" * (len(places) > _NAMES_SHOWN)
            merged[-1]["text"] += f"\nThe same happened {', '.join(places[:_NAMES_SHOWN])}{more}."
    return by_seriousness(merged)

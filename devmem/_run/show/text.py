"""A report as text. The page shows the same sentences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._core.units import format_bytes, plural
from ..._native.sites import describe, printable
from ..judge.process import row_order

if TYPE_CHECKING:
    from ..report import Report, Row

_FINDINGS_PRINTED, _ROWS_PRINTED, _PROCESSES_PRINTED = 8, 8, 8
_PEAK_LINES_PRINTED = 3


def verdict(run: dict[str, Any]) -> list[str]:
    """What leads a report that has no finding."""
    if run["allocations"] is None:
        return ["this file holds only a snapshot, and so no verdict"]
    if not run["allocations"]:
        return [
            "saw no device allocations, so it cannot say whether anything leaks",
            *reservations(run),
            "It sees those of CuPy, OpenCL, PyTorch and devmem in Python processes. "
            "The program may use another library, or have ended before its work began.",
        ]
    so_far = "" if run["finished"] else " so far"
    if run["unchecked"]:
        return [f"the check is incomplete. What it could see had no leak{so_far}", *reservations(run)]
    if rising := sum(row["trend"] == "rose to the end" for row in rows(run)):
        doubt = f", but {plural(rising, 'line')} rose and never fell, in a run too short to judge"
    else:
        doubt = ", but there is a doubt" if run["doubts"] else ""
    return [f"no leak found{so_far}{doubt}", *reservations(run)]


def reservations(run: dict[str, Any]) -> list[str]:
    """What was not checked, and what could not be judged."""
    return [f"Not checked: {text}." for text in run["unchecked"]] + [
        f"{text.rstrip('.')}." for text in run["doubts"]
    ]


def _peak(run: dict[str, Any]) -> str:
    """The peak, and the lines that were alive at that moment."""
    peak, total = run["peak"], format_bytes(run["peak_bytes"])
    parts = [
        f"{format_bytes(each['bytes'])} from {describe(each['file'], each['line'], each['function'])}"
        for each in peak["lines"][:_PEAK_LINES_PRINTED]
    ]
    if not parts:
        return f"Peak: {total}."
    more = len(peak["lines"]) - len(parts)
    lines = ", ".join(parts + [f"and {plural(more, 'more line')}"] * bool(more))
    if len(run["processes"]) > 1:
        return (
            f"Peak: {total}. Process {peak['pid']} had the highest, {format_bytes(peak['bytes'])}: {lines}."
        )
    if peak["bytes"] < run["peak_bytes"]:
        return f"Peak: {total}. Without the memory that has no line, {format_bytes(peak['bytes'])}: {lines}."
    return f"Peak: {total}, of which {lines}."


def summary(run: dict[str, Any]) -> list[str]:
    """The peak, how the run ended, and where each device's memory was then."""
    processes = run["processes"]
    facts = []
    if not run["finished"]:
        facts.append("the program had not ended when this was saved")
    elif ending := processes[0]["error"] or run["ending"]:
        facts.append(f"the program ended with {ending}")
    if rose := sum(row["trend"].startswith("rose") for row in rows(run)):
        facts.append(f"{plural(rose, 'line')} rose and never fell, which may be set-up or a leak")
    lines = [_peak(run)]
    active = [each for each in processes if each["devices"] or each["notes"]]
    for process in active[:_PROCESSES_PRINTED]:
        prefix = f"Process {process['pid']} ({process['name']}): " if len(processes) > 1 else ""
        lines += [f"{prefix}{note}" for note in process["notes"]]
        for device in process["devices"]:
            name = f" ({device['name']}, {format_bytes(device['total_bytes'])})" if device["name"] else ""
            moment = "at the end" if process["finished"] or not device["name"] else "when last seen"
            lines.append(f"{prefix}{device['id']}{name} {moment}: {device['text']}.")
    if len(active) > _PROCESSES_PRINTED:
        lines.append(f"And {len(active) - _PROCESSES_PRINTED:,} more processes, which --json lists.")
    if run["allocations"] is not None:
        contexts = sum(each["contexts_made"] for each in processes)
        lines.append(f"{plural(run['allocations'], 'allocation')}, {plural(contexts, 'context')} made.")
    return lines + [f"Note: {', '.join(facts)}."] * bool(facts)


def rows(run: dict[str, Any]) -> list[Row]:
    """The lines of all the processes, the growing ones first, and then by their share of the peak."""
    processes = run["processes"]
    if len(processes) == 1:
        return list(processes[0]["lines"])
    named: list[Row] = [
        row | {"where": f"{row['where']} (process {process['pid']})"}
        for process in processes
        for row in process["lines"]
    ]
    return sorted(named, key=row_order)


def render_text(report: Report) -> str:
    run = report["run"]
    blocks = [each["text"].split("\n") for each in run["findings"][:_FINDINGS_PRINTED]] or [verdict(run)]
    lines: list[str] = []
    for first, *rest in blocks:
        lines += [f"{'Also' if lines else 'devmem'}: {first}", *[f"  {line}" for line in rest]]
    if len(run["findings"]) > _FINDINGS_PRINTED:
        lines.append(
            f"And {plural(len(run['findings']) - _FINDINGS_PRINTED, 'more finding')}; --html lists them."
        )
    lines += [*reservations(run), ""] * bool(run["findings"]) + summary(run)
    table = rows(run)
    for row in table[:_ROWS_PRINTED]:
        lines += ["", _row_heading(row), *[f"    {row['source']}"] * bool(row["source"])]
        lines += [f"  {line}" for line in row["callers"] + row["holders"]]
    if len(table) > _ROWS_PRINTED:
        lines += ["", f"and {plural(len(table) - _ROWS_PRINTED, 'more line')}; --html lists them"]
    return "\n".join(map(printable, lines))


def _row_heading(row: Row) -> str:
    facts = []
    if row["held"] or row["count"]:
        facts.append(f"{format_bytes(row['held'])} in {plural(row['count'], 'buffer')}")
    if (at_peak := row.get("at_peak", 0)) not in (0, row["held"]):
        facts.append(f"{format_bytes(at_peak)} at the peak")
    if row["most"] > max(row["held"], at_peak):
        facts.append(f"up to {format_bytes(row['most'])}")
    if row["trend"]:
        facts.append(
            f"{row['trend'].removesuffix(' to the end')} by {format_bytes(row['rate'])} per allocation"
        )
    if row["leaked"]:
        facts.append(f"{plural(row['leaked'], 'buffer')} never closed")
    if row["allocations"]:
        facts.append(plural(row["allocations"], "allocation"))
    return f"{row['where']}: {', '.join(facts)}{''.join(f'  {label!r}' for label in row['labels'])}"

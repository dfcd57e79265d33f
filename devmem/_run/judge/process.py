"""One process as a report shows it: its findings, its devices and its source lines."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from ..._core.pools.thrashing import describe_thrashing
from ..._core.units import format_bytes, plural
from ..._diagnostics.places import describe_callers
from ..._native.sites import describe
from ..report import DeviceSummary, Finding, Process, Row
from . import waste
from .findings import findings_of
from .growth import Rise, held_by, rises_in, tensor_doubt, tensor_rise

if TYPE_CHECKING:
    from ..record import Device, Line, Record, Stack

_ROWS = 200
_NOTABLE_CACHE, _NOTABLE_TRACEBACK = 16 << 20, 1 << 20
_TRENDS = ("keeps growing", "rose to the end", "rose", "")


class Verdict(NamedTuple):
    record: Record
    process: Process
    findings: list[Finding]
    unchecked: list[str]  # What devmem could not check.
    doubts: list[str]  # What is no finding, but should be read before an all-clear is believed.


def judge(record: Record) -> Verdict:
    rises = rises_in(record)
    process = Process(
        pid=record["pid"],
        name=record["name"],
        started=record["started"],
        finished=record["finished"],
        error=record["error"],
        allocations=record["allocations"] + sum(each["allocations"] for each in record["tensors"]),
        peak_bytes=record["peak_bytes"],
        contexts_made=sum(count for device in record["devices"] for _, count in device["contexts"]),
        devices=[_summary(each, record) for each in record["devices"]],
        notes=_notes(record),
        lines=_rows(record, rises),
    )
    return Verdict(record, process, findings_of(record, rises), _unchecked(record), _doubts(record))


def _unchecked(record: Record) -> list[str]:
    found = list(record["gaps"])
    if record["is_sanitizing"] and record["allocations"] and record["unread_guards"] is None:
        found.append("the guard bytes were never read, as the process had no time for that before it ended")
    elif record["unread_guards"]:
        buffers = plural(record["unread_guards"], "buffer")
        found.append(f"the guard bytes of {buffers} were never read, as the work on them had not finished")
    return found


def _doubts(record: Record) -> list[str]:
    found = [text for each in record["tensors"] if not tensor_rise(each) and (text := tensor_doubt(each))]
    for stack in sorted(record["stacks"], key=lambda stack: -stack["nbytes"]):
        holder = stack["holder"]
        if holder and holder["accident"] == "traceback" and stack["nbytes"] >= _NOTABLE_TRACEBACK:
            place = describe(*stack["line"])
            return [
                *found,
                f"{format_bytes(holder['nbytes'])} from {place} is {held_by(holder)}. {holder['advice']}",
            ]
    return found


def _summary(device: Device, record: Record) -> DeviceSummary:
    untracked = device["untracked"]
    if untracked is None:
        untracked = next(
            (each["nbytes"] for each in record["untracked"] if each["device"] == device["id"]), None
        )
    tensors = sum(each["in_use"] for each in device["caches"] if each["owner"] == "PyTorch")
    parts = [
        f"{format_bytes(device['in_use'])} held" + f" ({format_bytes(tensors)} by PyTorch)" * bool(tensors)
    ]
    cached = [
        f"{format_bytes(each['cached'])} cached by {each['owner']}"
        for each in device["caches"]
        if each["cached"]
    ]
    parts += cached or ["0 B cached"]
    parts += ["untracked memory not known" if untracked is None else f"{format_bytes(untracked)} untracked"]
    parts += [f"{format_bytes(device['pinned_bytes'])} pinned on the host"] * bool(device["pinned_bytes"])
    parts += [f"{format_bytes(device['spilled_bytes'])} spilled to the host"] * bool(device["spilled_bytes"])
    return DeviceSummary(
        id=device["id"], name=device["name"], total_bytes=device["total_bytes"], text=", ".join(parts)
    )


def _notes(record: Record) -> list[str]:
    notes, measured = [], {each["device"] for each in record["untracked"]}
    for device in record["devices"]:
        notes.append(waste.churn_note(device, record["peak_bytes"]))
        notes += [
            f"{each['owner']}'s pool caches {format_bytes(each['cached'])} on {device['id']}, "
            f"which other programs see as in use. {each['how_to_empty']} gives it back."
            for each in device["caches"]
            if each["owner"] != "devmem" and each["cached"] >= _NOTABLE_CACHE
        ]
        if most := device["most_spilled"]:
            notes.append(f"Up to {format_bytes(most)} was spilled from {device['id']} to the host.")
        notes += [describe_thrashing(*each) for each in device["thrashed"]]
        if device["obstacle"] and device["id"] not in measured:
            notes.append(f"Untracked memory on {device['id']} was not checked: {device['obstacle']}.")
    for meter in record["untracked"]:
        if not meter["is_on_the_books"]:
            notes.append(
                f"On {meter['device']}, {format_bytes(meter['nbytes'])} is in use "
                "that devmem has no record of."
            )
        if meter["is_whole_card"]:
            notes.append(
                f"NVML cannot see this process, so the untracked figure for {meter['device']} is the whole "
                "card's, with other processes' memory."
            )
    return list(filter(None, notes))


def _rows(record: Record, rises: list[Rise]) -> list[Row]:
    """The growing lines first, then those that leaked to a finalizer, and then by their share of the peak."""
    rise_of = {id(rise.stack): rise for rise in rises}

    def rank(stack: Stack) -> int:
        rise = rise_of.get(id(stack))
        return 3 if rise is None else 0 if rise.keeps_growing else 1 if rise.is_recent else 2

    by_line: dict[Line, list[Stack]] = {line: [] for line, _ in record["peak"]["lines"][:_ROWS]}
    for stack in sorted(record["stacks"], key=lambda stack: (rank(stack), -stack["nbytes"], -stack["most"])):
        by_line.setdefault(stack["line"], []).append(stack)
    held: Counter[Line] = Counter()
    counts: Counter[Line] = Counter()
    labels: dict[Line, list[str]] = {}
    for site in (record["snapshot"] or {}).get("sites", ()):
        line = (site["file"], site["line"], site["function"])
        held[line] += site["live_bytes"] + site["retained_bytes"]
        counts[line] += site["live_count"]
        labels.setdefault(line, []).extend([site["label"]] if site["label"] else [])
    at_peak, sources = dict(record["peak"]["lines"]), dict(record["sources"])
    leaked = {each["line"]: each["count"] for each in record["finalized"]}
    rows = []
    for line, group in by_line.items():
        rise = rise_of.get(id(group[0])) if group else None
        rows.append(
            Row(
                where=describe(*line),
                source=sources.get(line, "").expandtabs(4),
                labels=labels.get(line, [])[:3],
                held=held[line],
                count=counts[line],
                most=max([held[line], at_peak.get(line, 0), *[stack["most"] for stack in group]]),
                at_peak=at_peak.get(line, 0),
                allocations=sum(stack["allocations"] for stack in group),
                rate=0.0 if rise is None else rise.rate,
                trend=_TRENDS[rank(group[0]) if group else -1],
                leaked=leaked.get(line, 0),
                callers=_callers(group) if len(group) > 1 or rise else [],
                holders=_holders(group, has_risen=rise is not None),
            )
        )
    return sorted(rows, key=row_order)[:_ROWS]


def row_order(row: Row) -> tuple[object, ...]:
    return row["trend"] != _TRENDS[0], not row["leaked"], -row.get("at_peak", 0), -row["most"]


def _callers(stacks: list[Stack]) -> list[str]:
    """What each caller of a shared line holds."""
    return [
        f"up to {format_bytes(stack['most'])}, {stack['allocations']:,} made, called from {path}"
        for stack in stacks[:3]
        if (path := describe_callers(stack["callers"]))
    ]


def _holders(stacks: list[Stack], *, has_risen: bool) -> list[str]:
    holders = [holder for stack in stacks[:3] if (holder := stack["holder"])]
    if at_the_end := [path for each in holders if not each["is_from_earlier"] for path in each["paths"]]:
        return list(dict.fromkeys(at_the_end))
    if has_risen and (earlier := stacks[0]["holder"]) and earlier["name"]:
        return [
            "while it grew:" if stacks[0]["count"] else "freed since, but while it grew:",
            *earlier["paths"],
        ]
    return []

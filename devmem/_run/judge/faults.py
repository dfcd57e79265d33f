"""Findings for what the program did wrong: a bad write, a refused call, a crash, a buffer never closed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.units import format_bytes, plural
from ..._diagnostics.places import describe_stack
from ..._native.sites import describe
from ..report import Finding, finding
from .growth import CLOSE_IT, held_by

if TYPE_CHECKING:
    from ..record import Crash, Fault, Held


def corruption(damage: Fault) -> Finding:
    lines = [f"a bad write on {damage['device']}: {damage['text']}", damage["advice"]]
    lines += [f"The sanitizer found {damage['count']:,} in that line's memory."] * (damage["count"] > 1)
    return finding("corruption", lines, damage["line"], damage["nbytes"], damage["device"])


def misuse(fault: Fault) -> Finding:
    by = f" of {describe(fault['library'])}" if fault["library"] else ""
    lines = [
        f"an OpenCL call{by} was refused at {fault['text']}",
        "It could have crashed the program, or changed other memory."
        + f" That happened {fault['count']:,} times." * (fault["count"] > 1),
        fault["advice"],
    ]
    return finding("misuse", lines, fault["line"], fault["nbytes"], fault["device"])


def death(crash: Crash) -> str:
    calls = crash["calls"]
    where = f" at {describe_stack(calls[0], calls[1:]).rstrip(',')}" if calls else ""
    return f"died of {crash['signal']}{where}"


def crashed(crash: Crash, *, is_sanitizing: bool) -> Finding:
    lines = [
        f"the program {death(crash)}",
        "A kernel runs after its launch has returned, so the fault may be in an earlier one.",
        "--sanitize was on, but it sees only writes near a buffer. Check the kernels' indices."
        if is_sanitizing
        else "Run it with --sanitize, which names a buffer that a kernel writes past.",
    ]
    return finding("crash", lines, next(iter(crash["calls"]), None), 0, None)


def left_open(held: Held) -> Finding:
    lines = [
        f"{plural(held['count'], 'buffer')} left open on {held['device']}: "
        f"{format_bytes(held['nbytes'])} from {describe(*held['line'])}",
        f"It was {held_by(held['holder'])}."
        if held_by(held["holder"])
        else "Nothing closed it before the end.",
        CLOSE_IT,
    ]
    return finding("unclosed", lines, held["line"], held["nbytes"], held["device"])


def finalized(held: Held) -> Finding:
    lines = [
        f"{plural(held['count'], 'buffer')} leaked to a finalizer on {held['device']}: "
        f"{format_bytes(held['nbytes'])} from {describe(*held['line'])}",
        "Nothing closed it, so its memory came back only when its last reference went.",
        CLOSE_IT,
    ]
    return finding("unclosed", lines, held["line"], held["nbytes"], held["device"])

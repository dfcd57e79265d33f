"""Names the place that memory came from. It needs no NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native.sites import Origin, describe

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from .._core.ledger import Line
    from .._native.sites import CallSite
    from .._native.stacks import StackTotals

_CALLERS_SHOWN = 3


def callers_of(stack: StackTotals) -> tuple[Line, ...]:
    """The user's lines that led to a stack's own, nearest first."""
    lines = [call.key for call in stack.calls if call.origin == Origin.USER and call.key != stack.site.key]
    return tuple([line for line in lines if line[0] != "<string>"])  # multiprocessing's code for a new child.


def library_in(calls: Iterable[CallSite]) -> str:
    """The file of the C library that made the innermost call, if one did."""
    return next((call.key[0] for call in calls if not call.key[2] and not call.key[0].startswith("<")), "")


def describe_callers(callers: Sequence[Line]) -> str:
    return ", from ".join(describe(*line) for line in callers[:_CALLERS_SHOWN])


def describe_stack(line: Line, callers: Sequence[Line], library: str = "") -> str:
    """The subject of a sentence. If it has a clause, it ends with that clause's comma."""
    clauses = []
    if library and library != line[0]:
        clauses.append(f"through {describe(library)}")
    if callers:
        clauses.append(f"called from {describe_callers(callers)}")
    return describe(*line) + "".join(f", {clause}" for clause in clauses) + "," * bool(clauses)

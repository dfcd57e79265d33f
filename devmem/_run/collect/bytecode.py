"""Says what kind of code a call is in."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Collection

    from ..._native.sites import CallSite

_ADDS_AN_ITEM = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_OPERATIONS = ("BINARY_", "UNARY_", "COMPARE_OP", "CALL")


@functools.lru_cache(1024)
def _loop_endings(call: CallSite) -> list[str]:
    """For each loop around a call, the name of the last real instruction before it jumps back."""
    endings, previous = [], ""
    for each in dis.get_instructions(call.code) if call.code else ():
        if "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname:
            if each.argval <= call.offset < each.offset:
                endings.append(previous)
        elif each.opname != "EXTENDED_ARG":
            previous = each.opname
    return endings


def operations_on(call: CallSite, lines: Collection[tuple[str, int, str]]) -> int:
    """How many instructions could make an array, on those of `lines` that are in the call's function."""
    file, _, function = call.key
    return sum(
        each.opname.startswith(_OPERATIONS) and (file, each.positions.lineno, function) in lines
        for each in (dis.get_instructions(call.code) if call.code else ())
        if each.positions is not None
    )


def is_in_loop(call: CallSite) -> bool:
    return bool(_loop_endings(call))


def is_in_comprehension(call: CallSite) -> bool:
    if call.code is None:  # It was read from inside a C library, where no code object can be kept.
        return bool(call.key[2]) and any(
            start <= call.key[1] <= end for start, end in _comprehension_lines(call.key[0])
        )
    return any(ending in _ADDS_AN_ITEM for ending in _loop_endings(call))


@functools.lru_cache(64)
def _comprehension_lines(file: str) -> list[tuple[int, int]]:
    """The first and the last line of each comprehension in a file."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    found = [each for each in ast.walk(tree) if isinstance(each, (ast.ListComp, ast.SetComp, ast.DictComp))]
    return [(each.lineno, each.end_lineno or each.lineno) for each in found]

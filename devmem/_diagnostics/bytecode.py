"""Says what kind of code a call is in."""

from __future__ import annotations

import dis
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._native.sites import CallSite

_ADDS_AN_ITEM = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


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


def is_in_loop(call: CallSite) -> bool:
    return bool(_loop_endings(call))


def is_in_comprehension(call: CallSite) -> bool:
    return any(ending in _ADDS_AN_ITEM for ending in _loop_endings(call))

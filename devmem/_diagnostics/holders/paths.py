"""Writes a chain of objects as the Python expression that follows it, and says what kind of holder it is."""

from __future__ import annotations

import functools
import gc
import re
import reprlib
import sys
import types
from collections import deque
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from ..._core.units import format_bytes
from ..._native.sites import printable
from .search import local_variables

_LRU_CACHE = type(functools.lru_cache(print))
_PLUMBING = ("cupy.", "pyopencl.", "devmem._native.", "devmem._backends.", "devmem._tracking.")
_SPECIAL = ("__traceback__", "__context__", "__cause__", "tb_next", "__defaults__", "args", "f_back")
_HISTORY = re.compile(r"__main__\.(_{1,3}|_\d+)")
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)
_LONGEST = 12


class Accident(StrEnum):
    """The well-known ways of holding memory without meaning to."""

    HISTORY = "output history"
    TRACEBACK = "traceback"
    LRU_CACHE = "lru_cache"
    CLOSURE = "closure"
    SLICE = "slice"
    DLPACK = "DLPack"
    CYCLE = "cycle"
    GRAPH = "graph"
    COMPILED = "compiled code"


class Remark(NamedTuple):
    accident: Accident
    advice: str


def holder_index(path: list[Any]) -> int:
    """Where a path reaches the buffer, array or handle. What follows is the library's own business."""
    index = len(path) - 1
    for position in reversed(range(len(path) - 1)):
        kind = type(path[position])
        if any(f"{base.__module__}.".startswith(_PLUMBING) for base in kind.__mro__):
            index = position
        elif kind not in (dict, list, tuple) or index - position > 2:
            break
    return index


def expression(root: str, path: list[Any]) -> str:
    steps, index = [], 1
    while index < len(path):
        if len(path) > 2 * _LONGEST and _LONGEST <= index < len(path) - _LONGEST:
            steps.append(f" ... {len(path) - _LONGEST - index:,} more steps ... ")
            index = len(path) - _LONGEST
        parent, child = path[index - 1], path[index]
        if index + 1 < len(path) and _attributes(parent) is child:
            index += 1
            child = path[index]
        try:
            steps.append(_step(parent, child))
        except Exception:  # The program's classes can do anything, and another thread can change a container.
            steps.append(".<?>")
        index += 1
    return printable(root + "".join(steps))


def _attributes(value: Any) -> Any:
    if issubclass(type(value), type):
        return gc.get_referents(vars(value))[0]  # The dict behind the read-only proxy.
    with suppress(Exception):
        return object.__getattribute__(value, "__dict__")
    return None


def _key_of(mapping: dict[Any, Any], child: Any) -> list[Any]:
    return [key for key, value in list(dict.items(mapping)) if value is child][:1]


def _step(parent: Any, child: Any) -> str:
    kind = type(parent)
    if issubclass(kind, dict) and (keys := _key_of(parent, child)):
        # Other keys' reprs may be slow, or download an array.
        plain = type(keys[0]) in (str, int, float, bool, bytes) or (
            type(keys[0]) is tuple and all(type(part) in (str, int, float) for part in keys[0])
        )
        return f"[{reprlib.repr(keys[0]) if plain else f'<a {type(keys[0]).__name__}>'}]"
    # The items are read through the base class, so that none of the program's code runs.
    for sequence in _SEQUENCES:
        items = list(sequence.__iter__(parent)) if issubclass(kind, sequence) else []
        for position, value in enumerate(items):
            if value is child:
                fields = getattr(kind, "_fields", None)
                is_named = sequence is tuple and type(fields) is tuple and position < len(fields)
                return f".{fields[position]}" if fields and is_named else f"[{position}]"
    if type(names := _attributes(parent)) is dict and (keys := _key_of(names, child)):
        return f".{keys[0]}"
    frame = parent if kind is types.FrameType else _frame_of(parent)
    if frame is not None and (keys := _key_of(local_variables(frame), child)):
        return f"{'' if frame is parent else '.<frame>'}.f_locals[{keys[0]!r}]"
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            is_field = isinstance(member, types.GetSetDescriptorType) and name in (*_SPECIAL, "cell_contents")
            if is_field or isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError, ValueError):
                    if member.__get__(parent) is child:
                        return f".{name}"
    return ".<lru_cache>" if kind is _LRU_CACHE else f".<a {type(child).__name__}>"


def _frame_of(value: Any) -> types.FrameType | None:
    if type(value) is types.GeneratorType:
        return value.gi_frame
    return value.cr_frame if type(value) is types.CoroutineType else None


def remarks(root: str, path: list[Any], nbytes: int) -> list[Remark]:
    """Advice for each well-known accident on this path, such as a saved traceback or an `lru_cache`."""
    found = []
    if _HISTORY.fullmatch(root) and hasattr(sys.modules.get("__main__"), "get_ipython"):
        name = root.removeprefix("__main__.")
        advice = f"IPython's output history keeps what a cell displayed. Drop it with %xdel {name}"
        found.append(Remark(Accident.HISTORY, advice))
    frames = [each.f_code.co_name for each in path if type(each) is types.FrameType]
    if frames and any(type(each) is types.TracebackType for each in path):
        fix = "Call traceback.clear_frames(error.__traceback__)."
        if root.startswith("sys."):  # Before Python 3.13, IPython leaves a copy that clear_frames() misses.
            fix = "Set sys.last_traceback.tb_next = None, and then call gc.collect()."
        advice = f"The traceback keeps the locals of {frames[-1]}(), and no collection frees them. {fix}"
        found.append(Remark(Accident.TRACEBACK, advice))
    for position, each in enumerate(path[:-1]):
        if type(each) is _LRU_CACHE:
            name = getattr(each, "__name__", "the function")
            advice = f"An lru_cache keeps it. Give it a small maxsize, or call {name}.cache_clear()."
            found.append(Remark(Accident.LRU_CACHE, advice))
        elif type(each) is types.FunctionType and each.__closure__ is path[position + 1]:
            cells = dict(zip(map(id, each.__closure__ or ()), each.__code__.co_freevars, strict=True))
            advice = (
                f"The closure {each.__name__}() captured it as {cells[id(path[position + 2])]!r}. "
                "Capture only the values that it needs."
            )
            found.append(Remark(Accident.CLOSURE, advice))
    with suppress(Exception):
        if (visible := int(path[-1].nbytes)) < nbytes / 2:
            advice = (
                f"It is a {format_bytes(visible)} slice, and a view keeps all {format_bytes(nbytes)} alive. "
                f"Keep a {'.copy()' if hasattr(path[-1], 'copy') else 'copy'} of it."
            )
            found.append(Remark(Accident.SLICE, advice))
    return found

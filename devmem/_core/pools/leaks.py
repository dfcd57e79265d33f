"""Says which buffers nobody closed: the finalizer's warning, and debug mode's log."""

from __future__ import annotations

import atexit
import warnings
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from ..._native.allocation import State
from ..._native.sites import printable
from .. import log
from ..ledger import ledger
from ..ordering import releases
from ..origins import PACKAGE
from ..settings import switch
from ..units import format_bytes, plural

if TYPE_CHECKING:
    from collections.abc import Callable
    from traceback import StackSummary

    from ..._native.allocation import Allocation

listeners: list[Callable[[Allocation], None]] = []  # Each is told of every leak, from a finalizer.
other_holdings: list[Callable[[], list[str]]] = []  # Each describes memory that is not on the books.

_HOW_HELD = {State.OPEN: "still open", State.RETAINED: "closed, but still retained by an array or handle"}
_MAX_LINES = 1024
_counts: Counter[str] = Counter()
_bytes: Counter[str] = Counter()
_warned: dict[str | tuple[str, type[Warning], int], int] = {}


class Debug:
    """What `debug()` returns. Leaving its ``with`` block restores the earlier setting."""

    def __init__(self, previous: bool) -> None:
        self._previous = previous

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        set_debugging(self._previous)


def set_debugging(on: bool) -> Debug:
    log_reclaimed()
    previous = is_debugging()
    ledger.capture_stack = _stack_capturer() if on else None
    return Debug(previous)


def is_debugging() -> bool:
    return ledger.capture_stack is not None


def debug_setting() -> bool:
    return switch("DEVMEM_DEBUG", False)


def _stack_capturer() -> Callable[[], StackSummary]:
    import inspect  # These are slow to load, and only debug mode needs them.
    import traceback

    def capture() -> StackSummary:
        frames = traceback.walk_stack(inspect.currentframe())
        outside = [pair for pair in frames if not pair[0].f_code.co_filename.startswith(PACKAGE)]
        return traceback.StackSummary.extract(reversed(outside), lookup_lines=False)

    return capture


def _with_stack(text: str, allocation: Allocation) -> str:
    if not allocation.stack:
        return text
    import traceback

    frames = [
        (printable(each.filename), each.lineno or 0, printable(each.name), printable(each.line or ""))
        for each in allocation.stack
    ]
    return f"{text}\n{''.join(traceback.format_list(frames)).rstrip()}"


def report_leak(allocation: Allocation) -> None:
    for listener in list(listeners):
        listener(allocation)
    where = str(allocation.site)
    name = f"buffer {allocation.label!r}" if allocation.label else "buffer"
    message = (
        f"the {format_bytes(allocation.nbytes)} {name} allocated at {where} was never closed and was "
        "reclaimed by its finalizer. Use it in a `with` block or a devmem.scope()."
    )
    if is_debugging():
        if len(_counts) > _MAX_LINES:
            log_reclaimed()
        _counts[where] += 1
        _bytes[where] += allocation.nbytes
        if _counts[where] == 1:
            log.warning("%s", _with_stack(message, allocation))
    if len(_warned) > _MAX_LINES:
        _warned.clear()
    file, line, _ = allocation.site.key
    try:
        warnings.warn_explicit(message, ResourceWarning, printable(file), line, registry=_warned)
    except Exception as error:  # A filter made it an error, and there is no caller to take it.
        log.error("%s: %s", type(error).__name__, error)


def log_reclaimed() -> None:
    """Log the total of each line that leaked again after its first entry, and start counting anew."""
    for where, count in dict(_counts).items():
        if count > 1:
            size, buffers = format_bytes(_bytes[where]), plural(count, "buffer")
            log.warning("%s in %s allocated at %s were reclaimed by finalizers", size, buffers, where)
    _counts.clear()
    _bytes.clear()


def log_held(moment: str) -> None:
    """One entry for each line and each way in which it holds memory, the largest first."""
    log_reclaimed()
    releases.catch_up()
    groups: dict[tuple[str, State], list[Allocation]] = {}
    for allocation in ledger.allocations():
        groups.setdefault((str(allocation.site), allocation.state), []).append(allocation)
    sizes = {key: sum(each.nbytes for each in group) for key, group in groups.items()}
    for where, state in sorted(groups, key=lambda key: -sizes[key]):
        group = groups[where, state]
        label = f" ({group[0].label!r})" if group[0].label else ""
        what = f"{format_bytes(sizes[where, state])} in {plural(len(group), 'buffer')}{label}"
        origin = f"allocated at {where}" if group[0].site.key[2] else f"from {where}"
        log.warning(
            "%s", _with_stack(f"{what} {origin} {_HOW_HELD.get(state, 'still held')} at {moment}", group[0])
        )
    for describe_rest in other_holdings:
        for text in describe_rest():
            log.warning("%s still held at %s", text, moment)


@atexit.register
def _log_open_buffers() -> None:
    if is_debugging() and not ledger.forked:
        log_held("exit")


# pytest imports devmem in every run, so a bad value must not raise here. Opening a device raises for it.
with suppress(ValueError):
    set_debugging(debug_setting())

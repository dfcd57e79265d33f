"""Says which buffers nobody closed: the finalizer's warning, and debug mode's log."""

from __future__ import annotations

import logging
import os
import sys
import traceback
import warnings
from collections import Counter
from typing import TYPE_CHECKING, Self

from .places import PACKAGE
from .sizes import format_bytes, plural

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from .lease import Lease

logger = logging.getLogger("devmem")
listeners: list[Callable[[Lease], None]] = []  # Each is told of every leak, from a finalizer.

_MAX_LINES = 1024
_counts: Counter[str] = Counter()
_bytes: Counter[str] = Counter()
_warned: dict[str | tuple[str, type[Warning], int], int] = {}


def setting(name: str, default: bool) -> bool:
    """An on/off environment variable."""
    text = os.environ.get(name, "").strip().strip("'\"").lower()
    if text not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ValueError(f"cannot read {name}={os.environ[name]!r}. Set it to 'on' or 'off'.")
    return text in ("1", "on", "true", "yes") if text else default


debugging = [setting("DEVMEM_DEBUG", False)]  # A list, so that compiled code reads it without a lookup.


class Debug:
    """What `debug()` returns. Leaving its ``with`` block restores the earlier setting."""

    def __init__(self, previous: bool) -> None:
        self._previous = previous

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        debug(self._previous)


def debug(on: bool = True) -> Debug:
    """Turn debug mode on or off for the process, or for a ``with`` block.

    Allocations record their whole stack. Buffers that a finalizer reclaims, or that are still open at
    `release_all()` or exit, are logged to the ``devmem`` logger at WARNING, grouped by line.
    """
    log_reclaimed()
    previous, debugging[0] = debugging[0], bool(on)
    return Debug(previous)


def capture_stack() -> traceback.StackSummary:
    frames = traceback.walk_stack(sys._getframe())
    outside = [pair for pair in frames if not pair[0].f_code.co_filename.startswith(PACKAGE)]
    return traceback.StackSummary.extract(reversed(outside), lookup_lines=False)


def _with_stack(text: str, lease: Lease) -> str:
    return f"{text}\n{''.join(lease.stack.format()).rstrip()}" if lease.stack else text


def report_leak(lease: Lease) -> None:
    for listener in list(listeners):
        listener(lease)
    where = str(lease.place)
    name = f"buffer {lease.label!r}" if lease.label else "buffer"
    message = (
        f"the {format_bytes(lease.nbytes)} {name} allocated at {where} was never closed and was "
        "reclaimed by its finalizer. Use it in a `with` block or a devmem.scope()."
    )
    if debugging[0]:
        if len(_counts) > _MAX_LINES:
            log_reclaimed()
        _counts[where] += 1
        _bytes[where] += lease.nbytes
        if _counts[where] == 1:
            logger.warning("%s", _with_stack(message, lease))
    if len(_warned) > _MAX_LINES:
        _warned.clear()
    try:
        warnings.warn_explicit(message, ResourceWarning, lease.place.file, lease.place.line, registry=_warned)
    except Exception as error:  # A filter made it an error, and there is no caller to take it.
        logger.error("%s: %s", type(error).__name__, error)


def log_reclaimed() -> None:
    """Log the total of each line that leaked again after its first entry, and start counting anew."""
    for where, count in list(_counts.items()):
        if count > 1:
            size, buffers = format_bytes(_bytes[where]), plural(count, "buffer")
            logger.warning("%s in %s allocated at %s were reclaimed by finalizers", size, buffers, where)
    _counts.clear()
    _bytes.clear()


def log_open(leases: Iterable[Lease], moment: str) -> None:
    log_reclaimed()
    groups: dict[str, list[Lease]] = {}
    for lease in leases:
        if lease.owner is not None:
            groups.setdefault(str(lease.place), []).append(lease)
    for where, group in groups.items():
        size = format_bytes(sum(lease.nbytes for lease in group))
        label = f" ({group[0].label!r})" if group[0].label else ""
        text = f"{size} in {plural(len(group), 'buffer')}{label} allocated at {where} still open at {moment}"
        logger.warning("%s", _with_stack(text, group[0]))

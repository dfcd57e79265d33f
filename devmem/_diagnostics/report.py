"""One line of totals for a long loop to print."""

from __future__ import annotations

import math
import sys
import threading
import time
from typing import TYPE_CHECKING, TextIO

from .._core.sizes import format_bytes
from .growth import Trends
from .snapshot import snapshot

if TYPE_CHECKING:
    from .snapshot import Snapshot

_GROWING_SHOWN = 3


class _Reporter:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.trends = Trends()
        self._held = 0
        self._written_at = -math.inf

    def line(self, now: Snapshot, label: object, interval: float) -> str | None:
        growing = self.trends.add(now)
        if time.monotonic() - self._written_at < interval:
            return None
        change = format_bytes(now._held() - self._held, signed=True)
        self._written_at, self._held = time.monotonic(), now._held()
        name = "" if label is None else f" [{printable(str(label))}]"
        parts = [f"devmem{name}: {now._totals()}, change {change}"]
        return " | ".join(parts + [growth.text("call") for growth in growing[:_GROWING_SHOWN]])


def printable(text: str) -> str:
    """Users' text with line breaks and terminal controls written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


_reporter = _Reporter()


def report(label: object = None, *, interval: float | None = None, file: TextIO | None = None) -> Snapshot:
    """Write one line of totals to `file` or stderr, and return the `Snapshot`.

    Call it once per step of a loop. When a source line's memory keeps growing, the report names it, with
    its rate and the calls left before memory runs out. `interval` is the least number of seconds between
    lines; calls in between still count as samples.
    """
    if interval is not None and not interval >= 0:
        raise ValueError(f"interval must be 0 or more seconds, not {interval!r}.")
    now = snapshot()
    with _reporter.lock:
        line = _reporter.line(now, label, interval or 0.0)
    if line is not None:
        print(line, file=sys.stderr if file is None else file, flush=True)
    return now


def forget_idle_lines(now: Snapshot) -> None:
    """After a teardown, lines that hold nothing start a new history."""
    with _reporter.lock:
        _reporter.trends.forget_idle(now)

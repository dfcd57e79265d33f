"""One line of totals for a long loop to print."""

from __future__ import annotations

import functools
import math
import sys
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, TextIO, cast

from .._backends import pytorch
from .._core.ledger import ledger
from .._core.pools.thrashing import describe_thrashing
from .._core.units import format_bytes, plural
from .._native.sites import describe, printable
from .._tracking.switch import keep_tracking
from .books import books, with_untracked
from .snapshot import held_by_line
from .trends import Trends
from .untracked import Readings, explained

if TYPE_CHECKING:
    from logging import Logger

    from .._core.backend import Meter
    from .._core.ledger import Line
    from .snapshot import Snapshot

_GROWING_SHOWN = 3


class _Reporter:
    def __init__(self) -> None:
        self.trends = Trends()
        self._readings = Readings(for_a_loop=True)
        self._latest: Snapshot | None = None
        self._explained: dict[Meter, int] = {}
        self._written: Snapshot | None = None
        self._written_at = -math.inf
        self._peak = 0  # With what only the libraries' own figures show.
        self._thrashed: Counter[Line] = Counter()  # As at the last line.

    def step(self, label: object, interval: float) -> tuple[Snapshot, str | None, bool]:
        """The snapshot, the line if one is due, and whether anything keeps growing."""
        now, is_due = books(), time.monotonic() - self._written_at >= interval
        if now is not self._latest:  # `books()` gives the same object while nothing changes.
            self._latest, self._explained = now, explained(now.devices)
            self._peak = max(self._peak, now.peak_bytes, now._in_use())
        self._readings.update(self._explained, is_shown=is_due)
        growing = self.trends.add(now, self._readings)
        line = None
        if is_due:
            name = "" if label is None else f" [{printable(str(label))}]"
            parts = [f"devmem{name}: {self._figures(now)}"]
            parts += [each.text("call") for each in growing[:_GROWING_SHOWN]]
            line = " | ".join(parts + self.new_thrashing())
            self._written, self._written_at = now, time.monotonic()
        return with_untracked(now, self._readings.of_this_process()), line, bool(growing)

    def new_thrashing(self) -> list[str]:
        """The source line whose buffers went back and forth the most since the last call, if any did."""
        counts = [Counter(each.thrashed) for each in dict(ledger.accounts).values() if each.thrashed]
        if not counts:
            return []
        before, self._thrashed = self._thrashed, sum(counts, Counter())
        return [describe_thrashing(*each) for each in (self._thrashed - before).most_common(1)]

    def _figures(self, now: Snapshot) -> str:
        figures = {
            "peak": self._peak,
            "retained": now.retained_bytes,
            "cached": now.cached_bytes + now.library_cached_bytes,
            "pinned": now.pinned_bytes,
            "spilled": now.spilled_bytes,
            "untracked" + " on the whole card" * bool(self._readings.whole_cards()): self._readings.on_gpus(),
        }
        parts = [f"{format_bytes(now._in_use())} in use{_change(self._written, now)}"]
        parts += [f"{format_bytes(nbytes)} {name}" for name, nbytes in figures.items() if nbytes]
        parts += [f"{plural(now.leaked_count, 'buffer')} never closed"] if now.leaked_count else []
        return ", ".join(parts)


def _change(before: Snapshot | None, now: Snapshot) -> str:
    """Since the last line: the change, and the source line that did most of it."""
    if before is None or before is now or not (change := now._in_use() - before._in_use()):
        return ""
    by_line = held_by_line(now)
    by_line.subtract(held_by_line(before))
    sign = 1 if change > 0 else -1
    line, nbytes = max(by_line.items(), key=lambda item: sign * item[1], default=(("", 0, ""), 0))
    if sign * nbytes <= 0 and now.spilled_bytes != before.spilled_bytes:
        return f" ({format_bytes(change, signed=True)}, {'back from' if change > 0 else 'to'} the host)"
    source = describe(*line).removesuffix(printable(f" in {line[2]}"))
    if sign * (change - now._held() + before._held()) > sign * nbytes:  # It is memory that has no line.
        source = "PyTorch's tensors" if pytorch.pools() else "the libraries' pools"
    return f" ({format_bytes(change, signed=True)}, from {source})"


_lock = threading.RLock()
_reporter = functools.cache(_Reporter)


def report(
    label: object = None, *, interval: float | None = None, file: TextIO | Logger | None = None
) -> Snapshot:
    """Write one line of totals to `file` or stderr, and return the `Snapshot`.

    Call it once per step of a loop. From the second line on, it names the source line that changed most.
    When a line's memory keeps growing, it also gives the rate and the calls left before memory runs out.
    `interval` is the least number of seconds between lines; calls in between still count as steps. `file` may
    be a `logging.Logger`, which gets the line at INFO, or at WARNING if something keeps growing.
    It turns tracking on, which then stays on.
    """
    if interval is not None and not interval >= 0:
        raise ValueError(f"interval must be 0 or more seconds, not {interval!r}.")
    keep_tracking()
    with _lock:
        now, line, is_growing = _reporter().step(label, interval or 0.0)
    if line is None:
        return now
    if file is None or hasattr(file, "write"):
        print(line, file=sys.stderr if file is None else cast("TextIO", file), flush=True)
    else:
        (file.warning if is_growing else file.info)("%s", line, stacklevel=2)
    return now


def forget_idle_lines() -> None:
    """After a teardown, lines that hold nothing start a new history."""
    with _lock:
        if _reporter.cache_info().currsize:
            _reporter().trends.forget_idle()
            _reporter().new_thrashing()

"""The untracked figure for code that asks often. Asking NVML can take milliseconds."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from .._backends.opencl.observer import native as observer

if TYPE_CHECKING:
    from collections.abc import Mapping

    from .._core.backend import Meter

_QUICK = 0.0001  # Seconds. A reading that took no longer is not worth keeping.
_SHARE = 100  # Any other serves for this many times as long as it took,
_MAX_AGE = 1.0  # up to this many seconds.


def excused_bytes(meter: Meter) -> int:
    """The part of a meter's figure that has a known cause, though it is no allocation on the books.

    That is OpenCL memory that queued work still keeps, and on a CPU device the program's NumPy arrays.
    """
    return observer.backlog_bytes() + (observer.numpy_bytes() if meter.counts_host_memory else 0)


class Reading(NamedTuple):
    nbytes: int | None
    is_whole_card: bool
    taken_at: float
    seconds: float  # That it took.
    # The shorter of this reading's time and the previous one's. One slow call may be only a start-up.
    usual_seconds: float


class Readings:
    """Keeps each meter's figure less what the books explain, which stays right as buffers come and go.

    With `for_a_loop`, a slow meter's reading serves for a second unless it is to be shown, and the whole
    card's figure stands in where the process has none.
    """

    def __init__(self, *, for_a_loop: bool) -> None:
        self._for_a_loop = for_a_loop
        self._latest: dict[Meter, Reading] = {}

    def update(self, explained: Mapping[Meter, int], *, fresh: bool = False, is_shown: bool = False) -> None:
        """`explained` has each meter with the bytes that the books explain. With `fresh`, all are asked."""
        latest = {}
        for meter, nbytes in explained.items():
            last = self._latest.get(meter)
            if last is None or fresh or not meter.is_slow or not self._serves(last, is_shown):
                last = self._read(meter, nbytes, last)
            latest[meter] = last
        self._latest = latest

    def _serves(self, reading: Reading, is_shown: bool) -> bool:
        age = time.monotonic() - reading.taken_at
        is_costly = reading.usual_seconds > _QUICK and age < _SHARE * reading.usual_seconds
        return age < _MAX_AGE and (is_costly or (self._for_a_loop and not is_shown))

    def _read(self, meter: Meter, explained: int, last: Reading | None) -> Reading:
        began, own = time.monotonic(), meter.process_bytes()
        used = meter.card_bytes() if own is None and self._for_a_loop else own
        now, nbytes = time.monotonic(), None if used is None else max(used - explained, 0)
        usual = 0.0 if last is None else min(now - began, last.seconds)
        return Reading(nbytes, own is None and used is not None, now, now - began, usual)

    def of_this_process(self) -> dict[Meter, int]:
        readings = self._latest.items()
        return {
            meter: each.nbytes
            for meter, each in readings
            if each.nbytes is not None and not each.is_whole_card
        }

    def on_gpus(self) -> int:
        """On a CPU device the figure is mostly the interpreter, and means nothing until it grows."""
        return sum([each.nbytes or 0 for meter, each in self._latest.items() if not meter.counts_host_memory])

    def unexplained(self) -> int:
        return sum(
            [max((each.nbytes or 0) - excused_bytes(meter), 0) for meter, each in self._latest.items()]
        )

    def whole_cards(self) -> set[Meter]:
        return {meter for meter, each in self._latest.items() if each.is_whole_card}

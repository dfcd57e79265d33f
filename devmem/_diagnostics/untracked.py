"""Untracked memory: what a meter shows beyond what the books explain. It needs no NumPy."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from .._backends.opencl.observer import native as observer
from .._core.ledger import ledger

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from .._core.backend import Meter
    from .snapshot import Snapshot

_QUICK = 0.0001  # Seconds. A reading that took no longer is not worth keeping.
_SHARE = 100  # Any other serves for this many times as long as it took,
_MAX_AGE = 1.0  # up to this many seconds.


def meters_of(device_ids: Iterable[str]) -> dict[Meter, list[str]]:
    """Each meter, with the ids of the devices that share it."""
    sharing: dict[Meter, list[str]] = {}
    for name in device_ids:
        if (meter := ledger.accounts[name].meter) is not None:
            sharing.setdefault(meter, []).append(name)
    return sharing


def explained(devices: Mapping[str, Snapshot]) -> dict[Meter, int]:
    """For each meter, how much of its figure devmem's pools, tracked memory and the libraries' pools make up.

    An array that is both tracked and in a library's pool counts once.
    """
    on_books = {
        name: each.reserved_bytes + max(each.external_bytes, each.library_bytes) + each.library_cached_bytes
        for name, each in devices.items()
    }
    on_host = sum([each.pinned_bytes + each.spilled_bytes for each in devices.values()])
    return {
        meter: sum([on_books[name] for name in names]) + on_host * meter.counts_host_memory
        for meter, names in meters_of(devices).items()
    }


def _excused_bytes(meter: Meter) -> int:
    """The part of a meter's figure that has a known cause, though it is no allocation on the books.

    That is OpenCL memory that queued work still keeps, and on a CPU device the program's NumPy arrays.
    """
    if not meter.counts_host_memory:
        return observer.backlog_bytes()
    # Spilled buffers are NumPy arrays too, but the books explain those.
    spilled = sum([each.spilled for each in dict(ledger.accounts).values()])
    return observer.backlog_bytes() + observer.numpy_bytes() - spilled


class Reading(NamedTuple):
    beyond_books: int | None  # It is negative while tracked buffers have not been given their memory.
    is_whole_card: bool
    taken_at: float
    seconds: float  # That it took.
    # The shorter of this reading's time and the previous one's. One slow call may be only a start-up.
    usual_seconds: float

    @property
    def untracked(self) -> int:
        return max(self.beyond_books or 0, 0)

    def unexplained(self, meter: Meter) -> int:
        """What is left to judge growth by."""
        return (self.beyond_books or 0) - _excused_bytes(meter)


def read(meter: Meter, explained_bytes: int, last: Reading | None, *, or_whole_card: bool) -> Reading:
    """With `or_whole_card`, the card's figure stands in where the process has none."""
    began, own = time.monotonic(), meter.process_bytes()
    used = meter.card_bytes() if own is None and or_whole_card else own
    now, beyond_books = time.monotonic(), None if used is None else used - explained_bytes
    usual = 0.0 if last is None else min(now - began, last.seconds)
    return Reading(beyond_books, own is None and used is not None, now, now - began, usual)


class Readings:
    """Keeps readings for code that asks often, as asking NVML can take milliseconds.

    What a meter shows beyond the books stays right as buffers come and go.
    With `for_a_loop`, a slow meter's reading serves for a second unless it is to be shown, and the whole
    card's figure stands in where the process has none.
    """

    def __init__(self, *, for_a_loop: bool) -> None:
        self._for_a_loop = for_a_loop
        self._latest: dict[Meter, Reading] = {}

    def update(self, explained: Mapping[Meter, int], *, fresh: bool = False, is_shown: bool = False) -> None:
        """`explained` has each meter with the bytes that the books explain. With `fresh`, all are asked."""
        latest = {}
        for meter, nbytes in () if ledger.forked else explained.items():
            last = self._latest.get(meter)
            if last is None or fresh or not meter.is_slow or not self._serves(last, is_shown):
                last = read(meter, nbytes, last, or_whole_card=self._for_a_loop)
            latest[meter] = last
        self._latest = latest

    def _serves(self, reading: Reading, is_shown: bool) -> bool:
        age = time.monotonic() - reading.taken_at
        is_costly = reading.usual_seconds > _QUICK and age < _SHARE * reading.usual_seconds
        return age < _MAX_AGE and (is_costly or (self._for_a_loop and not is_shown))

    def of_this_process(self) -> dict[Meter, int]:
        readings = self._latest.items()
        return {
            meter: each.untracked
            for meter, each in readings
            if each.beyond_books is not None and not each.is_whole_card
        }

    def on_gpus(self) -> int:
        """On a CPU device the figure is mostly the interpreter, and means nothing until it grows."""
        return sum([each.untracked for meter, each in self._latest.items() if not meter.counts_host_memory])

    def unexplained(self) -> int:
        return sum([max(each.unexplained(meter), 0) for meter, each in self._latest.items()])

    def whole_cards(self) -> set[Meter]:
        return {meter for meter, each in self._latest.items() if each.is_whole_card}

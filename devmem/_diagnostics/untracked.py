"""The untracked figure for a loop that asks in every step."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from .snapshot import meters_of, unexplained

if TYPE_CHECKING:
    from .._core.backend import Meter
    from .snapshot import Snapshot

_MAX_AGE = 1.0  # Seconds for which a slow meter's reading serves.


class Reading(NamedTuple):
    nbytes: int | None
    is_whole_card: bool
    taken_at: float


class Readings:
    def __init__(self) -> None:
        self._latest: dict[Meter, Reading] = {}

    def update(self, now: Snapshot, *, fresh: bool) -> None:
        """With `fresh`, ask even the slow meters."""
        previous, self._latest = self._latest, {}
        for meter in meters_of(now):
            reading = previous.get(meter)
            if (
                reading is None
                or fresh
                or not meter.is_slow
                or time.monotonic() > reading.taken_at + _MAX_AGE
            ):
                own = meter.process_bytes()
                used = meter.card_bytes() if own is None else own
                nbytes = None if used is None else unexplained(used, meter, now)
                reading = Reading(nbytes, own is None and used is not None, time.monotonic())
            self._latest[meter] = reading

    def of_this_process(self) -> dict[Meter, int]:
        readings = self._latest.items()
        return {
            meter: each.nbytes
            for meter, each in readings
            if each.nbytes is not None and not each.is_whole_card
        }

    def total(self) -> int | None:
        known = [each.nbytes for each in self._latest.values() if each.nbytes is not None]
        return sum(known) if known else None

    def has_whole_card(self) -> bool:
        return any(each.is_whole_card for each in self._latest.values())

"""The books: bytes by device and source line. Written only inside the gate."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from . import capi
from .gate import COMPILED, gate
from .places import places

if TYPE_CHECKING:
    from collections.abc import Callable

    from .backend import Meter
    from .places import Place

_LABELS_PER_LINE = 32
_OTHER_LABELS = "(other labels)"
_IDLE_LINES = 1024


class Tally:
    """What one source line holds on one device under one label."""

    def __init__(self, account: Account, place: Place, label: str | None) -> None:
        self.account = account
        self.file = place.file
        self.line = place.line
        self.function = place.function
        self.label = label
        self.listed = True
        self.zero()

    def zero(self) -> None:
        self.users = self.live_count = self.external_count = 0
        self.live_bytes = self.retained_bytes = self.external_bytes = 0

    def add(self, nbytes: int) -> None:
        self.users += 1
        self.live_count += 1
        self.live_bytes += nbytes
        account = self.account
        account.in_use += nbytes
        if account.in_use > account.peak:
            account.peak = account.in_use
        total = _ledger.in_use = _ledger.in_use + nbytes
        if total > _ledger.peak:
            _ledger.peak = total
        if total + _ledger.external > _ledger.high:
            _ledger.high = total + _ledger.external

    def retain(self, nbytes: int) -> None:
        self.live_count -= 1
        self.live_bytes -= nbytes
        self.retained_bytes += nbytes

    def remove(self, nbytes: int, retained: bool) -> None:
        self.users -= 1
        if retained:
            self.retained_bytes -= nbytes
        else:
            self.live_count -= 1
            self.live_bytes -= nbytes
        self.account.in_use -= nbytes
        _ledger.in_use -= nbytes

    def add_external(self, nbytes: int, count: int) -> None:
        self.users += count
        self.external_count += count
        self.external_bytes += nbytes
        _ledger.external += nbytes
        _ledger.high = max(_ledger.high, _ledger.in_use + _ledger.external)


class Account:
    """One physical device, shared by every context and pool on it."""

    def __init__(self, device_id: str, capacity: int, meter: Meter | None) -> None:
        self.id = device_id
        self.capacity = capacity
        self.meter = meter
        self.in_use = self.peak = self.reserved = 0
        self.leaked_count = self.driver_allocs = 0
        self.heaps: dict[Any, None] = {}
        self.contexts: dict[object, object] = {}  # For each of devmem's, a key of its native context.
        self.seen_contexts: dict[object, object] = {}
        self.contexts_made: Counter[str] = Counter()  # By source line.
        self.departures: list[Any] = []
        self._lines: dict[tuple[str, int, str], dict[str | None, Tally]] = {}
        self._prune_at = _IDLE_LINES

    def context_count(self) -> int:
        """devmem's contexts, and the native ones that `install()` sees and devmem has not adopted."""
        return len(self.contexts) + len(set(self.seen_contexts.values()) - set(self.contexts.values()))

    def count_context(self) -> None:
        line = str(places.user())
        self.contexts_made[line if len(self.contexts_made) < _IDLE_LINES else "other lines"] += 1

    def held_at(self, place: Place) -> int:
        rows = self._lines.get(place.key, {})
        return sum([row.live_bytes + row.retained_bytes + row.external_bytes for row in list(rows.values())])

    def cached_tally(self, place: Place, label: str | None) -> Tally | None:
        tally: Tally | None = place.tally
        if tally is not None and tally.account is self and tally.label is label and tally.listed:
            return tally
        return None

    def tally(self, place: Place, label: str | None) -> Tally:
        tally = self.cached_tally(place, label)
        if tally is None:
            tally = place.tally = self._look_up(place, label)
        return tally

    def _look_up(self, place: Place, label: str | None) -> Tally:
        if len(self._lines) >= self._prune_at:
            self._lines = {key: rows for key, rows in self._lines.items() if _prune(rows)}
            self._prune_at = 2 * len(self._lines) + _IDLE_LINES
        rows = self._lines.setdefault(place.key, {})
        if label not in rows and len(rows) >= _LABELS_PER_LINE and _prune(rows) >= _LABELS_PER_LINE:
            label = _OTHER_LABELS
        if label not in rows:
            rows[label] = Tally(self, place, label)
        rows[label].listed = True
        return rows[label]

    def tallies(self) -> list[Tally]:
        return [tally for rows in list(self._lines.values()) for tally in list(rows.values())]


def _prune(rows: dict[str | None, Tally]) -> int:
    """Drop the rows that hold nothing, and return how many remain."""
    for label, tally in list(rows.items()):
        if not tally.users:
            tally.listed = False
            del rows[label]
    return len(rows)


class Sighting:
    """An allocation that a library made by itself. It is on the books until `token` dies or `end()`."""

    def __init__(self, account: Account, nbytes: int, token: object) -> None:
        self.account = account
        self.nbytes = nbytes
        self.place = places.user()
        self.serial = _ledger.serial = _ledger.serial + 1
        self.tally: Tally | None = None
        self.hold: Any = capi.weak(token, self)
        tally = self.account.cached_tally(self.place, None)
        if COMPILED and not gate.busy and tally is not None:
            self._enter(tally)
        else:
            gate.submit(self, True)
        if _ledger.observer is not None:
            _ledger.observe(self.place)

    def __call__(self, dead: object) -> None:
        self.end()

    def end(self) -> None:
        self.hold = None
        if COMPILED and not gate.busy:
            self.settle()
        elif not capi.is_finalizing():
            gate.submit(self, False)

    def settle(self) -> None:
        alive = self.hold is not None and self.hold() is not None
        if self not in _ledger.sightings:
            if alive:
                self._enter(self.account.tally(self.place, None))
        elif not alive and self.tally is not None:
            del _ledger.sightings[self]
            self.tally.add_external(-self.nbytes, -1)

    def _enter(self, tally: Tally) -> None:
        self.tally = tally
        _ledger.sightings[self] = None
        tally.add_external(self.nbytes, 1)


class Gauge:
    """The most bytes held at once (live, retained and external) between two readings."""

    def __init__(self) -> None:
        self.high = 0
        gate.run(_ledger.attach, self)

    def read(self) -> int:
        return gate.run(_ledger.read, self)

    def close(self) -> None:
        _ledger.gauges.pop(self, None)


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.sightings: dict[Sighting, None] = {}
        self.gauges: dict[Gauge, None] = {}
        self.in_use = self.peak = self.external = self.high = self.serial = 0
        # Told of an allocation at a place, it returns how many more may pass there before it is told again.
        self.observer: Callable[[Place], int] | None = None

    def observe(self, place: Place) -> None:
        place.countdown -= 1
        if place.countdown <= 0 and self.observer is not None and not gate.entered():
            place.countdown = self.observer(place)

    def account(self, device_id: str, capacity: int, meter: Meter | None) -> Account:
        known = self.accounts.get(device_id)
        return known or self.accounts.setdefault(device_id, Account(device_id, capacity, meter))

    def attach(self, gauge: Gauge) -> None:
        self.read(gauge)
        self.gauges[gauge] = None

    def read(self, gauge: Gauge) -> int:
        for each in list(self.gauges):
            each.high = max(each.high, self.high)
        high = gauge.high
        gauge.high = self.high = self.in_use + self.external
        return high

    def heaps(self) -> list[Any]:
        return [heap for account in list(self.accounts.values()) for heap in list(account.heaps)]

    def leases(self) -> list[Any]:
        """Every lease that holds memory. Unlike the tallies, this costs a step for each buffer."""
        return [lease for heap in self.heaps() for lease in heap.leases()]

    def audit(self) -> None:
        """Catch up with objects whose finalizer an interrupt cut short."""
        for entry in self.leases() + list(self.sightings):
            entry.settle()

    def repair(self) -> None:
        """Count everything again from the facts that a single assignment changes."""
        self.in_use = self.external = 0
        for account in list(self.accounts.values()):
            account.in_use = account.reserved = 0
            for tally in account.tallies():
                tally.zero()
        for heap in self.heaps():
            heap.rebuild()
        for lease in self.leases():
            lease.recount()
        for sighting in list(self.sightings):
            assert sighting.tally is not None
            sighting.tally.add_external(sighting.nbytes, 1)
        self.audit()


ledger = _ledger = Ledger()  # Compiled, the second name is a C variable.
gate.repair = _ledger.repair

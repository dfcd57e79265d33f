"""The books at one moment, as plain immutable values."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.ledger import ledger
from .._core.ordering import releases
from .._core.units import format_bytes, plural
from .._native.counters import DeviceReading
from .._native.sites import describe
from .figures import FIGURES, FORMAT
from .library_pools import PoolUsage, library_pools, total_usage
from .templating import render
from .untracked import Readings

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .._core.backend import LibraryPool, Meter
    from .._core.ledger import Account, Line

_SITES_SHOWN = 10
_readings = Readings(for_a_loop=False)


@dataclass(frozen=True)
class Site:
    """What one source line holds under one label. `live_bytes` includes the libraries' own memory."""

    file: str
    line: int
    function: str
    label: str | None
    live_bytes: int
    live_count: int
    retained_bytes: int

    def _held(self) -> int:
        return self.live_bytes + self.retained_bytes

    def _where(self) -> str:
        return describe(self.file, self.line, self.function)

    def __str__(self) -> str:
        parts = [f"{format_bytes(self.live_bytes)} in {plural(self.live_count, 'buffer')}"]
        if self.retained_bytes:
            parts = [*parts[: bool(self.live_count)], f"{format_bytes(self.retained_bytes)} retained"]
        label = "" if self.label is None else f"  {self.label!r}"
        return f"{', '.join(parts)}  {self._where()}{label}"


class _Devices(Mapping[str, "Snapshot"]):
    """Read-only like a mapping proxy, which cannot be pickled."""

    def __init__(self, items: Mapping[str, Snapshot]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Snapshot:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Device memory at one moment. It is immutable and picklable, and keeps no buffer alive.

    ``reserved_bytes == live_bytes + retained_bytes + cached_bytes``. `sites` is largest first, `devices`
    has a snapshot for each device id, and ``after - before`` is the change in every figure.
    Pinned host memory is in `pinned_bytes`, `sites` and `leaked_count`, and in no other figure.
    """

    live_bytes: int = 0
    live_count: int = 0
    retained_bytes: int = 0
    cached_bytes: int = 0
    reserved_bytes: int = 0
    peak_bytes: int = 0
    external_bytes: int = 0
    untracked_bytes: int | None = None
    leaked_count: int = 0
    driver_allocs: int = 0
    context_count: int = 0
    pinned_bytes: int = 0
    library_bytes: int = 0
    library_cached_bytes: int = 0
    sites: tuple[Site, ...] = ()
    devices: Mapping[str, Snapshot] = _Devices({})

    def __sub__(self, before: Snapshot) -> Snapshot:
        if not isinstance(before, Snapshot):
            return NotImplemented
        return _combine([(self, 1), (before, -1)])

    def to_dict(self) -> dict[str, Any]:
        """The snapshot as values that ``json`` takes, with ``"format": 1``."""
        return {
            "format": FORMAT,
            **{name: getattr(self, name) for name in (*FIGURES, "untracked_bytes")},
            "sites": [dataclasses.asdict(site) for site in self.sites],
            "devices": {name: device.to_dict() for name, device in self.devices.items()},
        }

    def _held(self) -> int:
        return self.live_bytes + self.retained_bytes + self.external_bytes

    def _in_use(self) -> int:
        """What is held, and what the libraries' pools have in use. An array in both figures counts once."""
        if len(self.devices) > 1:
            return sum(device._in_use() for device in self.devices.values())
        return self.live_bytes + self.retained_bytes + max(self.external_bytes, self.library_bytes)

    def _totals(self) -> str:
        parts = [f"{format_bytes(self.live_bytes)} live in {plural(self.live_count, 'buffer')}"]
        # Where tracking sees the arrays in the libraries' pools, they are in the external figure already.
        unseen = self._in_use() - self._held() if self.external_bytes else self.library_bytes
        figures = {
            "retained": self.retained_bytes,
            "external": self.external_bytes,
            "cached": self.cached_bytes,
            "reserved": self.reserved_bytes,
            "peak": self.peak_bytes,
            "in use in library pools": unseen,
            "cached in library pools": self.library_cached_bytes,
            "pinned": self.pinned_bytes,
        }
        always = ("cached", "reserved", "peak")
        parts += [
            f"{format_bytes(nbytes)} {name}" for name, nbytes in figures.items() if nbytes or name in always
        ]
        if self.leaked_count:
            parts.append(f"{self.leaked_count:,} leaked")
        return ", ".join(parts)

    def __str__(self) -> str:
        untracked = (
            "" if self.untracked_bytes is None else f", {format_bytes(self.untracked_bytes)} untracked"
        )
        lines = [self._totals() + untracked]
        if len(self.devices) > 1:
            lines += [f"  {name}: {device._totals()}" for name, device in self.devices.items()]
        return "\n".join(lines + list_sites(self.sites))

    def __repr__(self) -> str:
        return f"<Snapshot {self._totals()}>"

    def _repr_html_(self) -> str:
        return render("devmem._diagnostics", "snapshot.html", snapshot=self)


def list_sites(sites: tuple[Site, ...]) -> list[str]:
    more = len(sites) - _SITES_SHOWN
    return [f"  {site}" for site in sites[:_SITES_SHOWN]] + [f"  and {plural(more, 'more site')}"] * (
        more > 0
    )


def held_by_line(snapshot: Snapshot) -> Counter[Line]:
    held: Counter[Line] = Counter()
    for site in snapshot.sites:
        held[site.file, site.line, site.function] += site._held()
    return held


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    """The sum of snapshots from several processes."""
    return _combine([(each, 1) for each in snapshots])


def _combine(terms: list[tuple[Snapshot, int]]) -> Snapshot:
    untracked = [sign * term.untracked_bytes for term, sign in terms if term.untracked_bytes is not None]
    names = dict.fromkeys(name for term, _ in terms for name in term.devices)
    return Snapshot(
        **{name: sum(sign * getattr(term, name) for term, sign in terms) for name in FIGURES},
        untracked_bytes=sum(untracked) if terms and len(untracked) == len(terms) else None,
        sites=sum_sites((site, sign) for term, sign in terms for site in term.sites),
        devices=_Devices(
            {n: _combine([(t.devices[n], sign) for t, sign in terms if n in t.devices]) for n in names}
        ),
    )


def sum_sites(terms: Iterable[tuple[Site, int]]) -> tuple[Site, ...]:
    """One site for each line and label, largest first. Each term has a sign."""
    rows: dict[tuple[str, int, str, str | None], tuple[int, int, int]] = {}
    for site, sign in terms:
        key = (site.file, site.line, site.function, site.label)
        live, count, retained = rows.get(key, (0, 0, 0))
        rows[key] = (
            live + sign * site.live_bytes,
            count + sign * site.live_count,
            retained + sign * site.retained_bytes,
        )
    sites = [Site(*key, *row) for key, row in rows.items() if any(row)]
    return tuple(sorted(sites, key=lambda site: (-site._held(), site.file, site.line, site.label or "")))


class _RawReading(NamedTuple):
    """All that a device's snapshot is made from."""

    device: DeviceReading
    pinned: DeviceReading
    library: PoolUsage
    library_pinned: int
    context_count: int


_NOTHING = DeviceReading(0, 0, 0, 0, [])


def _read(account: Account, pools: list[LibraryPool]) -> _RawReading:
    on_host = ledger.pinned_accounts.get(account.id)
    return _RawReading(
        account.read(),
        _NOTHING if on_host is None else on_host.read(),
        total_usage(account, pools),
        account.library_pinned.held,
        account.context_count(),
    )


def _snapshot_of(raw: _RawReading) -> Snapshot:
    reading, pinned, library = raw.device, raw.pinned, raw.library
    live = sum(row.live_bytes for row in reading.sites)
    retained = sum(row.retained_bytes for row in reading.sites)
    sites = [
        Site(
            *row.key,
            row.label,
            row.live_bytes + row.external_bytes,
            row.live_count + row.external_count,
            row.retained_bytes,
        )
        for row in reading.sites + pinned.sites
    ]
    return Snapshot(
        live_bytes=live,
        live_count=sum(row.live_count for row in reading.sites),
        retained_bytes=retained,
        cached_bytes=reading.reserved - live - retained,
        reserved_bytes=reading.reserved,
        peak_bytes=reading.peak,
        external_bytes=sum(row.external_bytes for row in reading.sites),
        leaked_count=reading.leaked_count + pinned.leaked_count,
        pinned_bytes=pinned.reserved + raw.library_pinned,
        library_bytes=library.in_use,
        library_cached_bytes=library.cached,
        driver_allocs=reading.driver_allocs,
        context_count=raw.context_count,
        sites=sum_sites((site, 1) for site in sites),  # Two threads may each have made a row for one line.
    )


_latest: tuple[object, Snapshot] = (None, Snapshot())


def books() -> Snapshot:
    """A snapshot without `untracked_bytes`, which asks the system and so costs more than the rest."""
    global _latest
    releases.catch_up()
    pools = library_pools()
    raw = {name: _read(account, pools) for name, account in sorted(dict(ledger.accounts).items())}
    # A healthy loop holds the same at each step, and making the snapshot is most of the cost.
    readings, (earlier, total) = (raw, ledger.peak), _latest
    if readings != earlier:
        devices = {name: _snapshot_of(each) for name, each in raw.items()}
        summed = next(iter(devices.values())) if len(devices) == 1 else merge(devices.values())
        total = _changed(summed, peak_bytes=readings[1], devices=_Devices(devices))
        _latest = (readings, total)
    return total


def _changed(snapshot: Snapshot, **figures: Any) -> Snapshot:
    """As `dataclasses.replace`, in a third of the time."""
    return Snapshot(**vars(snapshot) | figures)


def snapshot() -> Snapshot:
    """The memory held now, in total, by device and by source line. It opens no device and starts no tracking.

    Its cost grows with the number of source lines, not of buffers. Where the driver is slow to give
    `untracked_bytes`, that figure may be up to a second old.
    """
    return with_readings(books())


def meters_of(total: Snapshot) -> dict[Meter, list[str]]:
    """Each meter, with the ids of the devices that share it."""
    sharing: dict[Meter, list[str]] = {}
    for name in () if ledger.forked else total.devices:
        if (meter := ledger.accounts[name].meter) is not None:
            sharing.setdefault(meter, []).append(name)
    return sharing


def explained(total: Snapshot) -> dict[Meter, int]:
    """For each meter, how much of its figure the books explain."""
    by_device = {
        name: each._in_use() + each.cached_bytes + each.library_cached_bytes
        for name, each in total.devices.items()
    }
    return {
        meter: sum(by_device[name] for name in names) + total.pinned_bytes * meter.counts_host_memory
        for meter, names in meters_of(total).items()
    }


def with_readings(total: Snapshot, *, fresh: bool = False) -> Snapshot:
    """`total` with `untracked_bytes` from the meters."""
    _readings.update(explained(total), fresh=fresh)
    return with_untracked(total, _readings.of_this_process())


def with_untracked(total: Snapshot, untracked: Mapping[Meter, int]) -> Snapshot:
    """`total` with these figures for `untracked_bytes`."""
    if not untracked:
        return total
    meters = meters_of(total)
    known = [meter for meter in meters if meter in untracked]
    by_device = {name: untracked[meter] for meter in known for name in meters[meter]}
    devices = {
        name: _changed(device, untracked_bytes=by_device.get(name)) for name, device in total.devices.items()
    }
    in_all = sum(untracked[meter] for meter in known) if known else None
    return _changed(total, untracked_bytes=in_all, devices=_Devices(devices))

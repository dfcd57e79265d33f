"""The books at one moment, as plain immutable values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.gate import gate
from .._core.ledger import ledger
from .._core.places import describe
from .._core.sizes import format_bytes, plural
from .templating import render

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .._core.ledger import Account

_FORMAT = 1
_SITES_SHOWN = 10
_FIGURES = (
    "live_bytes", "live_count", "retained_bytes", "cached_bytes", "reserved_bytes", "peak_bytes",
    "external_bytes", "leaked_count", "driver_allocs", "context_count",
)  # fmt: skip


@dataclass(frozen=True)
class Site:
    """What one source line holds under one label. `live_bytes` includes what `install()` sees."""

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
    sites: tuple[Site, ...] = ()
    devices: Mapping[str, Snapshot] = _Devices({})

    def __sub__(self, before: Snapshot) -> Snapshot:
        if not isinstance(before, Snapshot):
            return NotImplemented
        return _combine([(self, 1), (before, -1)])

    def to_dict(self) -> dict[str, Any]:
        """The snapshot as values that ``json`` takes, with ``"format": 1``."""
        return {
            "format": _FORMAT,
            **{name: getattr(self, name) for name in (*_FIGURES, "untracked_bytes")},
            "sites": [dataclasses.asdict(site) for site in self.sites],
            "devices": {name: device.to_dict() for name, device in self.devices.items()},
        }

    def _held(self) -> int:
        return self.live_bytes + self.retained_bytes + self.external_bytes

    def _totals(self) -> str:
        parts = [f"{format_bytes(self.live_bytes)} live in {plural(self.live_count, 'buffer')}"]
        for name in ("retained", "external", "cached", "reserved", "peak"):
            nbytes = getattr(self, f"{name}_bytes")
            if nbytes or name not in ("retained", "external"):
                parts.append(f"{format_bytes(nbytes)} {name}")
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
        lines += [f"  {site}" for site in self.sites[:_SITES_SHOWN]]
        if len(self.sites) > _SITES_SHOWN:
            lines.append(f"  and {plural(len(self.sites) - _SITES_SHOWN, 'more site')}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Snapshot {self._totals()}>"

    def _repr_html_(self) -> str:
        return render("snapshot.html", snapshot=self)


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    """The sum of snapshots from several processes."""
    return _combine([(each, 1) for each in snapshots])


def _combine(terms: list[tuple[Snapshot, int]]) -> Snapshot:
    rows: dict[tuple[str, int, str, str | None], tuple[int, int, int]] = {}
    for term, sign in terms:
        for site in term.sites:
            key = (site.file, site.line, site.function, site.label)
            live, count, retained = rows.get(key, (0, 0, 0))
            rows[key] = (
                live + sign * site.live_bytes,
                count + sign * site.live_count,
                retained + sign * site.retained_bytes,
            )
    untracked = [sign * term.untracked_bytes for term, sign in terms if term.untracked_bytes is not None]
    names = dict.fromkeys(name for term, _ in terms for name in term.devices)
    return Snapshot(
        **{name: sum(sign * getattr(term, name) for term, sign in terms) for name in _FIGURES},
        untracked_bytes=sum(untracked) if terms and len(untracked) == len(terms) else None,
        sites=_ranked(Site(*key, *row) for key, row in rows.items() if any(row)),
        devices=_Devices(
            {n: _combine([(t.devices[n], sign) for t, sign in terms if n in t.devices]) for n in names}
        ),
    )


def _ranked(sites: Iterable[Site]) -> tuple[Site, ...]:
    return tuple(sorted(sites, key=lambda site: (-site._held(), site.file, site.line, site.label or "")))


def _read(account: Account) -> Snapshot:
    tallies = [tally for tally in account.tallies() if tally.users]
    live = sum(tally.live_bytes for tally in tallies)
    retained = sum(tally.retained_bytes for tally in tallies)
    return Snapshot(
        live_bytes=live,
        live_count=sum(tally.live_count for tally in tallies),
        retained_bytes=retained,
        cached_bytes=account.reserved - live - retained,
        reserved_bytes=account.reserved,
        peak_bytes=account.peak,
        external_bytes=sum(tally.external_bytes for tally in tallies),
        leaked_count=account.leaked_count,
        driver_allocs=account.driver_allocs,
        context_count=account.context_count(),
        sites=_ranked(
            Site(
                t.file, t.line, t.function, t.label,
                t.live_bytes + t.external_bytes, t.live_count + t.external_count, t.retained_bytes,
            )
            for t in tallies
        ),
    )  # fmt: skip


def books() -> Snapshot:
    """A snapshot without `untracked_bytes`, which asks the system and so costs more than the rest."""
    devices, peak = gate.run(
        lambda: ({name: _read(account) for name, account in sorted(ledger.accounts.items())}, ledger.peak)
    )
    return dataclasses.replace(merge(devices.values()), peak_bytes=peak, devices=_Devices(devices))


def snapshot() -> Snapshot:
    """The memory held now, in total, by device and by source line. It opens no device.

    Its cost grows with the number of source lines, not of buffers.
    """
    total = books()
    meters = {name: None if gate.forked else ledger.accounts[name].meter for name in total.devices}
    untracked = {}
    for meter in set(meters.values()):
        used = None if meter is None else meter.process_bytes()
        if used is not None:
            sharing = [device for name, device in total.devices.items() if meters[name] is meter]
            untracked[meter] = max(used - sum(d.reserved_bytes + d.external_bytes for d in sharing), 0)
    devices = {
        name: dataclasses.replace(device, untracked_bytes=untracked.get(meters[name]))
        for name, device in total.devices.items()
    }
    known = sum(untracked.values()) if untracked else None
    return dataclasses.replace(total, untracked_bytes=known, devices=_Devices(devices))

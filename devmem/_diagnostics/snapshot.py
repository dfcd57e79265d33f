"""The books at one moment, as plain immutable values. It needs no NumPy.

Stored pickles name this module and its classes, so they must stay here.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.units import format_bytes, plural
from .._native.sites import describe
from .figures import FIGURES, FORMAT
from .templating import render

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .._core.ledger import Line

_SITES_SHOWN = 10


@dataclass(frozen=True)
class Site:
    """What one source line holds under one label. `live_bytes` includes external and spilled memory."""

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
    Pinned host memory is in `pinned_bytes`, `sites` and `leaked_count`, and in no other figure. A buffer
    that a pool has moved to the host is in `spilled_bytes` and `sites`, and in no other figure.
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
    spilled_bytes: int = 0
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
            "spilled to the host": self.spilled_bytes,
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


def changed(snapshot: Snapshot, devices: Mapping[str, Snapshot] | None = None, **figures: Any) -> Snapshot:
    """As `dataclasses.replace`, in a third of the time."""
    if devices is not None:
        figures["devices"] = _Devices(devices)
    return Snapshot(**vars(snapshot) | figures)

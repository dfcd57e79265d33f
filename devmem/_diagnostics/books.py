"""Reads the books into a `Snapshot`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from .._core.ledger import ledger
from .._core.ordering import releases
from .._native.counters import DeviceReading
from .._tracking.activity import activity_on, context_count
from .library_pools import PoolUsage, library_pools, total_usage
from .snapshot import Site, Snapshot, changed, merge, sum_sites
from .untracked import Readings, explained, meters_of

if TYPE_CHECKING:
    from .._core.backend import LibraryPool, Meter
    from .._core.ledger import Account

_readings = Readings(for_a_loop=False)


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
        activity_on(account).pinned.held,
        context_count(account),
    )


def _snapshot_of(raw: _RawReading) -> Snapshot:
    reading, pinned, library = raw.device, raw.pinned, raw.library
    live = sum(row.live_bytes for row in reading.sites)
    retained = sum(row.retained_bytes for row in reading.sites)
    sites = [
        Site(
            *row.key,
            row.label,
            row.live_bytes + row.external_bytes + row.spilled_bytes,
            row.live_count + row.external_count + row.spilled_count,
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
        spilled_bytes=sum(row.spilled_bytes for row in reading.sites),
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
        total = changed(summed, peak_bytes=readings[1], devices=devices)
        _latest = (readings, total)
    return total


def totals_of(account: Account, pools: list[LibraryPool]) -> Snapshot:
    """Only the figures that `explained` reads. It visits no line, and so is quick enough for each sample."""
    library, on_host = total_usage(account, pools), ledger.pinned_accounts.get(account.id)
    return Snapshot(
        reserved_bytes=account.reserved,
        external_bytes=account.external,
        spilled_bytes=account.spilled,
        library_bytes=library.in_use,
        library_cached_bytes=library.cached,
        pinned_bytes=activity_on(account).pinned.held + (on_host.reserved if on_host else 0),
    )


def snapshot() -> Snapshot:
    """The memory held now, in total, by device and by source line. It opens no device and starts no tracking.

    Its cost grows with the number of source lines, not of buffers. Where the driver is slow to give
    `untracked_bytes`, that figure may be up to a second old.
    """
    return with_readings(books())


def with_readings(total: Snapshot, *, fresh: bool = False) -> Snapshot:
    """`total` with `untracked_bytes` from the meters."""
    _readings.update(explained(total.devices), fresh=fresh)
    return with_untracked(total, _readings.of_this_process())


def with_untracked(total: Snapshot, untracked: Mapping[Meter, int]) -> Snapshot:
    """`total` with these figures for `untracked_bytes`."""
    if not untracked or ledger.forked:
        return total
    meters = meters_of(total.devices)
    known = [meter for meter in meters if meter in untracked]
    by_device = {name: untracked[meter] for meter in known for name in meters[meter]}
    devices = {
        name: changed(device, untracked_bytes=by_device.get(name)) for name, device in total.devices.items()
    }
    in_all = sum(untracked[meter] for meter in known) if known else None
    return changed(total, untracked_bytes=in_all, devices=devices)

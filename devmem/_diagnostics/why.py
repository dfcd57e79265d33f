"""`why()`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from .._backends import pytorch
from .._core.buffers.buffer import Buffer
from .._core.buffers.host_buffer import HostBuffer
from .._core.ledger import Account, ledger
from .._core.ordering import releases
from .._core.pools.thrashing import describe_thrashing
from .._core.units import format_bytes, plural
from .._native.allocation import Allocation, State
from .._native.sites import describe
from .._tracking.switch import keep_tracking
from .books import books
from .holders.naming import find_holders
from .holders.tensors import tensor_holders
from .library_pools import hooked_library, library_pools, lines_that_keep_blocks
from .snapshot import Site, Snapshot
from .untracked import Readings, explained

if TYPE_CHECKING:
    from .._core.backend import LibraryPool
    from .holders.tensors import TensorHolder

_NOTABLE = 16 << 20
_SITES_SHOWN = 5

Key = tuple[str, int, str, str | None]


class Explanation(str):
    """Text that IPython shows as it is, and not in quotes."""

    __slots__ = ()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def why(target: Buffer[Any] | HostBuffer[Any] | Site | None = None) -> str:
    """The reference paths that keep a `Buffer`, a `Site`'s memory, or the largest sites' memory alive.

    Each starts at a global, a local or a traceback, such as ``__main__.history[3].field``. The search
    stops within two seconds and says so if it had to. It frees nothing and keeps nothing alive.
    Raises `TypeError` for any other target. It turns tracking on, which then stays on.
    """
    keep_tracking()
    return Explanation(_why(target))


def _why(target: object) -> str:
    if isinstance(target, (Buffer, HostBuffer)):
        if target._allocation.state is State.FREED:
            return f"{target!r} holds no memory."
        return explain([target._allocation], every_path=True)
    if isinstance(target, Site):
        chosen = by_site(allocations()).get((target.file, target.line, target.function, target.label))
        return explain(chosen) if chosen else f"{target._where()} holds no memory."
    if target is not None:
        raise TypeError(f"why() takes a Buffer, a Site from snapshot().sites or nothing, not {type(target)}.")
    parts = [explain(allocations()), *_unheld(books())]
    return "\n".join(filter(None, parts)) or "No device memory is held."


def _unheld(now: Snapshot) -> list[str]:
    """The memory that no allocation in the books holds."""
    lines, pools = [], library_pools()
    for name, device in now.devices.items():
        account = ledger.accounts[name]
        for pool in pools:
            lines += _in_library_pool(account, pool) if pool.device_id == name else []
        if device.cached_bytes >= _NOTABLE:
            lines.append(
                f"devmem caches {format_bytes(device.cached_bytes)} on {name}. devmem.trim() gives it back."
            )
        if device.spilled_bytes:
            lines.append(
                f"{format_bytes(device.spilled_bytes)} of those buffers is spilled from {name} to the host."
            )
            thrashed = Counter(account.thrashed).most_common()
            lines += [describe_thrashing(*each) for each in thrashed if account.held_at(each[0])][:1]
    if now.pinned_bytes:
        lines.append(f"{format_bytes(now.pinned_bytes)} of host memory is pinned, in use or cached.")
    return [*lines, *_untracked(now)] if lines or now._in_use() else []


def _untracked(now: Snapshot) -> list[str]:
    """A CPU device's figure is left out, as it is mostly the interpreter."""
    readings = Readings(for_a_loop=True)
    readings.update(explained(now.devices))
    if not (nbytes := readings.on_gpus()):
        return []
    if readings.whole_cards():
        return [f"{format_bytes(nbytes)} more is untracked on the whole card. NVML cannot see this process."]
    return [f"{format_bytes(nbytes)} more is untracked: other libraries or the driver hold it."]


def _in_library_pool(account: Account, pool: LibraryPool) -> list[str]:
    lines, is_hooked = [], pool.library == hooked_library(account)
    if (unseen := pool.in_use - account.external * is_hooked) > pool.in_use / 2:
        lines.append(f"{format_bytes(unseen)} is in use in {pool.library}'s pool on {account.id}.")
    if pool.library == pytorch.NAME:
        lines += describe_tensors([each for each in tensor_holders() if each.device == account.id])
    if pool.cached:
        cached = format_bytes(pool.cached)
        lines.append(
            f"{pool.library}'s pool caches {cached} on {account.id}. {pool.how_to_empty} gives it back."
        )
    if pool.cached and is_hooked:
        lines += [
            f"  But {format_bytes(own)} from {describe(*line)} keeps {format_bytes(kept)} of it."
            for line, (own, kept) in lines_that_keep_blocks(account, pool.cached).items()
        ]
    return lines


def describe_tensors(holders: list[TensorHolder]) -> list[str]:
    return [
        f"  {format_bytes(each.nbytes)} in {plural(each.tensor_count, 'tensor')} held by {each.name}, "
        f"such as {each.example}"
        for each in holders[:_SITES_SHOWN]
    ]


def allocations() -> list[Allocation]:
    """Every allocation that holds memory, external ones included."""
    releases.catch_up()
    return ledger.allocations()


def by_site(chosen: list[Allocation]) -> dict[Key, list[Allocation]]:
    """Allocations by site, largest first."""
    groups: dict[Key, list[Allocation]] = {}
    for each in chosen:
        groups.setdefault((*each.totals.key, each.totals.label), []).append(each)
    return dict(sorted(groups.items(), key=lambda item: -sum([each.nbytes for each in item[1]])))


def explain(chosen: list[Allocation], *, every_path: bool = False) -> str:
    groups = by_site(chosen)
    shown = dict(list(groups.items())[:_SITES_SHOWN])
    lines = []
    for key, holders in find_holders(shown, every_path=every_path).items():
        size, label = format_bytes(sum(each.nbytes for each in shown[key])), key[3]
        head = f"{size} in {plural(len(shown[key]), 'buffer')}  {describe(*key[:3])}"
        lines += [head if label is None else f"{head}  {label!r}", *[f"  {line}" for line in holders.lines]]
    if len(groups) > len(shown):
        lines.append(f"and {plural(len(groups) - len(shown), 'smaller site')}")
    return "\n".join(lines)

"""Takes a picture of a device at the moment when an allocation fails."""

from __future__ import annotations

import threading
import traceback
from typing import TYPE_CHECKING

from ..._backends import pytorch
from ..._backends.opencl.observer import native as observer
from ..._core import loader
from ..._core.ledger import ledger
from ..._core.origins import waiting_calls
from ..._core.pools.host_room import host_room
from ..._core.pools.out_of_memory import could_spill
from ..._core.pools.spilling import spilling_pools
from ..._diagnostics.books import books, with_readings
from ..._diagnostics.library_pools import library_pools
from ..._diagnostics.places import library_in
from ..._diagnostics.room import free_bytes, state_of
from ..._diagnostics.snapshot import held_by_line
from ..._diagnostics.why import allocations
from ..._native.sites import Origin
from ..._tracking.activity import activity_on, context_count, thread_name
from ..record import Card, Held, Line, Shortage, Spilling
from .bytecode import is_in_comprehension, operations_on
from .devices import caches_on, kept_blocks_on
from .errors import first_line
from .holders import LONG_SEARCH, as_data, holders_of_tensors, search

if TYPE_CHECKING:
    from ..._core.ledger import Account, Limit
    from ..._diagnostics.snapshot import Snapshot
    from ..._native.allocation import Allocation
    from ..._native.sites import CallSite

_LINES_SEARCHED, _NEWEST = 8, 64
_DEVICE_LIBRARIES = ("cupy", "cupy_backends", "pyopencl", "devmem")


def calls_of_request(calls: list[CallSite] | None) -> list[CallSite]:
    """Those given, or else this thread's. For a library's own thread, the waiting script's follow."""
    sites, thread = ledger.sites, threading.get_ident()
    own = sites.threads(thread)[thread] if calls is None else calls
    return own if sites.user(own).origin == Origin.USER else own + waiting_calls(sites, len(own) < 2)


def picture(
    account: Account,
    nbytes: int,
    limit: Limit | None,
    calls: list[CallSite],
    crash: BaseException | None = None,
) -> Shortage:
    """`calls` are those of the request. `crash` is its error, if that has ended the program."""
    now = with_readings(books(), fresh=True)
    device, site, pools = now.devices.get(account.id, now), ledger.sites.user(calls), library_pools()
    on_device = [each for each in allocations() if each.totals.device is account and each.host_copy is None]
    groups: dict[Line | None, list[Allocation]] = {
        line: [] for line, _ in held_by_line(device).most_common(_LINES_SEARCHED)
    }
    for each in on_device:
        groups.get(each.site.key, []).append(each)
    own = [each for each in on_device if each.thread == threading.get_ident()]
    newest = groups[None] = sorted(own, key=lambda each: -each.serial)[:_NEWEST]
    holders = search({line: members for line, members in groups.items() if members}, LONG_SEARCH, crash)
    unnamed = holders[None].unnamed if None in holders and not library_in(calls) else frozenset()
    held = [
        Held(
            line=line, device=account.id, count=len(members), nbytes=sum(each.nbytes for each in members),
            holder=as_data(holders[line]) if line in holders else None,
        )
        for line, members in groups.items()
        if line is not None and members
    ]  # fmt: skip
    is_on_gpu = account.meter is not None and not account.meter.counts_host_memory
    has_tensors = any(each.library == pytorch.NAME for each in pools)
    return Shortage(
        device=account.id,
        line=site.key,
        library=library_in(calls),
        nbytes=nbytes,
        message="" if crash is None else first_line(crash),
        count=1,
        limit=limit,
        total_bytes=account.capacity,
        largest=account.largest_allocation,
        free_bytes=free_bytes(account),
        in_use=device._in_use(),
        untracked=device.untracked_bytes if is_on_gpu else None,
        held=held,
        caches=caches_on(account, device, pools),
        kept_blocks=kept_blocks_on(account, pools),
        tensor_holders=holders_of_tensors(account.id, crash) if has_tensors else (),
        temporaries=_temporaries(newest, unnamed, calls),
        is_in_comprehension=any(is_in_comprehension(each) for each in calls if each.origin == Origin.USER),
        backlog=observer.backlog_bytes(),
        thread=thread_name(),
        threads=list(activity_on(account).threads),
        other_cards=_other_cards(account, now),
        spilling=_spilling(account, nbytes, on_device),
    )


def _spilling(account: Account, nbytes: int, on_device: list[Allocation]) -> Spilling:
    pools = [each for each in spilling_pools(account) if each.in_use]
    if not pools:
        return "would help" if could_spill(on_device, nbytes) else ""
    if any(each.movable_bytes for each in pools) and host_room() < nbytes:
        return "host is full"
    held = sum(each.in_use - each.movable_bytes for each in pools)
    return "held by handles" if 2 * held > account.in_use + account.external else ""


def _temporaries(newest: list[Allocation], unnamed: frozenset[int], calls: list[CallSite]) -> tuple[int, int]:
    """This thread's latest allocations, as far back as none of the user's variables holds them.

    Compiled code can hold memory unseen too. So there may be no more than the expression has operations.
    """
    count = next((n for n, each in enumerate(newest) if each.serial not in unnamed), len(newest))
    lines = {each.site.key for each in newest[:count]}
    users = [call for call in calls if call.origin == Origin.USER]
    if count > sum(operations_on(call, lines | {call.key}) for call in users):
        return 0, 0
    return count, sum(each.nbytes for each in newest[:count])


def _other_cards(account: Account, now: Snapshot) -> list[Card]:
    backend = account.id.partition(":")[0]
    cards = []
    for info in loader.load(backend).devices() if backend in loader.imported() else ():
        if info.id != account.id and (backend == "cuda" or info.name == account.name):
            known = ledger.accounts.get(info.id)
            in_use = now.devices[info.id]._in_use() if info.id in now.devices else 0
            if (free := None if known is None else free_bytes(known)) is not None:
                in_use = info.total_bytes - free
            is_open = state_of(info.id).has_context or bool(known and context_count(known))
            threads = list(activity_on(known).threads if known else ())
            cards.append(Card(id=info.id, in_use=in_use, is_open=is_open, threads=threads))
    return cards


def picture_of_error(error: BaseException, seen: list[Line]) -> Shortage | None:
    """For an error of a request that no hook saw. `seen` are the lines whose failures have their picture.

    An OpenCL driver may refuse only at a buffer's first use, and other libraries allocate unseen.
    """
    kind = type(error)
    is_ours = kind.__module__.partition(".")[0] in _DEVICE_LIBRARIES
    if "OutOfMemory" not in kind.__name__ and not (
        is_ours and "Memory" in f"{kind.__name__} {first_line(error)}"
    ):
        return None
    calls = _calls_of(error)
    # It may only explain an earlier error, as that of `map_batches` does.
    if any(call.key in seen for call in calls + _calls_of(error.__cause__)):
        return None
    for backend in loader.imported():  # devmem may have seen no allocation on that device.
        loader.load(backend).open_accounts()
    now, accounts = books(), list(ledger.accounts.values())
    if not accounts:
        return None
    fullest = max(accounts, key=lambda each: _fullness(each, now))
    return picture(fullest, 0, None, calls, error)


def _calls_of(error: BaseException | None) -> list[CallSite]:
    frames = traceback.walk_tb(None if error is None else error.__traceback__)
    return [ledger.sites.site_in(frame, line) for frame, line in frames][::-1]


def _fullness(account: Account, now: Snapshot) -> int:
    free, device = free_bytes(account), now.devices.get(account.id)
    return account.capacity - free if free is not None else device._in_use() if device else 0

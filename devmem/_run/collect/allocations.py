"""The part of a record that comes from the allocations that devmem saw. It loads NumPy."""

from __future__ import annotations

import gc
import linecache
from collections import Counter
from typing import TYPE_CHECKING

from ..._backends import pytorch
from ..._backends.opencl.observer import native as observer
from ..._core.ledger import ledger
from ..._core.log import note_gap
from ..._core.sanitizer.switch import inspect_everything
from ..._diagnostics.books import books, totals_of, with_readings, with_untracked
from ..._diagnostics.library_pools import library_pools
from ..._diagnostics.snapshot import held_by_line
from ..._diagnostics.untracked import explained, meters_of
from ..._diagnostics.why import allocations
from ..._native.allocation import State
from ..._native.sites import in_full
from ..._tracking.switch import install
from ..record import Backlog, Held, Holder, Line, Peak, Record
from .devices import DeviceReader
from .errors import contained
from .events import Events
from .holders import holders_of
from .out_of_memory import picture_of_error
from .stacks import read_loops, read_peak, read_stacks
from .tensors import TensorWatch

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._core.backend import Meter
    from ..._native.allocation import Allocation
    from ..._native.stacks import StackTotals
    from ..timeline import Point

_STACKS_SEARCHED = 20
_LINES_PER_POINT = 6
_MAX_LINES = 10


class AllocationRecorder:
    def __init__(self, on_news: Callable[[bool], None]) -> None:
        self.events = Events(on_news)
        self._installation = install()
        self._first_serial = ledger.serial
        self._devices = DeviceReader(self.events.contexts_made)
        self._tensors = {
            device: TensorWatch(device, self.events.budget, usage.allocations)
            for device, usage in pytorch.usage().items()
        }
        self._peak, self._since_last_point = ledger.follow_peak(), ledger.follow_peak()
        self._peak_as_read = Peak(nbytes=0, lines=(), stacks=())
        self._most_in_use = 0
        self._final_holders: dict[StackTotals, Holder] = {}
        self._unread_guards: int | None = None

    def stop(self) -> None:
        self.events.stop()
        self._installation.close()

    # For the sampler.

    def accounted_bytes(self) -> dict[Meter, int | None]:
        """For the meter of each device in use, the bytes that devmem or a library's pool can explain.

        It is None while CuPy's pool waits for the driver, as the meter may or may not show that memory yet.
        """
        pools, accounts = library_pools(), dict(ledger.accounts)
        for account in accounts.values():
            self._devices.note_pool(account, pools)
        known = explained({name: totals_of(account, pools) for name, account in accounts.items()})
        unsettled = meters_of([each.device_id for each in pools if each.is_growing])
        return {**known, **dict.fromkeys(unsettled)}

    def sample_tensors(self) -> bool:
        """Says whether there are any to follow."""
        for device, usage in pytorch.usage().items():
            if device not in self._tensors:
                self._tensors[device] = TensorWatch(device, self.events.budget, 0)
            self._tensors[device].add(usage)
        return pytorch.tensor_type() is not None

    def fill(self, point: Point) -> None:
        now = books()
        on_device = held_by_line(now)
        for account in dict(ledger.accounts).values() if now.spilled_bytes else ():
            for row in account.read().sites:
                on_device[row.key] -= row.spilled_bytes
        lines = {in_full(*line): nbytes for line, nbytes in (+on_device).most_common(_LINES_PER_POINT)}
        point["live"], point["cached"] = now._in_use(), now.cached_bytes + now.library_cached_bytes
        point["pinned"], point["lines"] = now.pinned_bytes, lines
        ended, self._since_last_point = self._since_last_point, ledger.follow_peak()
        point["peak"] = max(ended.nbytes, point["live"])
        self._most_in_use = max(self._most_in_use, point["peak"])

    # For the end.

    @contained("read the guard bytes")
    def read_guards(self) -> bool:
        """Says whether the sanitizer is on."""
        self._unread_guards = inspect_everything()
        return ledger.sanitizer is not None

    @contained("take its final look")
    def look_for_holders(self, error: BaseException | None, *, is_fatal: bool) -> None:
        """`error` ended the program, or with `is_fatal` false only a notebook's cell, which then keeps it."""
        crash, events = error if is_fatal else None, self.events
        if error is not None and (shortage := picture_of_error(error, list(events.shortages))):
            events.shortages[shortage["line"]] = shortage
        self._final_holders = holders_of(_largest_stacks(self._allocations()), crash=crash)
        self.sample_tensors()
        for watch in list(self._tensors.values()):
            watch.search(crash)

    def _allocations(self) -> list[Allocation]:
        return [each for each in allocations() if each.serial > self._first_serial]

    # For the record.

    def describe(self, record: Record, untracked: dict[Meter, int], *, is_final: bool) -> dict[Meter, str]:
        """Fill in `record`. Returns a device's id for each meter."""
        events = self.events
        now = with_readings(books(), fresh=True) if is_final else with_untracked(books(), untracked)
        stacks, pools = [each for each in list(events.table.stacks) if each.allocations], library_pools()
        accounts = [ledger.accounts[name] for name in now.devices]
        record["snapshot"] = now.to_dict()
        record["devices"] = [self._devices.read(each, now, pools, stacks, is_final) for each in accounts]
        if is_final and self._allocations():
            gc.collect()  # What this frees was waiting for the collector. The figures above still hold it.
        # What a forked child finds on its books is its parent's.
        if self._peak.nbytes != self._peak_as_read["nbytes"] and not ledger.forked:
            self._peak_as_read = read_peak(self._peak, stacks)
        record["peak"], record["peak_bytes"] = self._peak_as_read, max(self._most_in_use, self._peak.nbytes)
        wanted = {*events.finalized, *[line for line, _ in record["peak"]["lines"][:100]]}
        record["stacks"] = read_stacks(stacks, self._holders(), wanted)
        record["loops"] = read_loops(stacks)
        lines = {*[each["line"] for each in record["stacks"]], *wanted}
        record["sources"] = [(line, linecache.getline(*line[:2]).strip()[:200]) for line in lines]
        record["allocations"] = ledger.serial - self._first_serial
        record["steps"], record["launches"] = ledger.clock.steps, ledger.clock.launches
        record["tensors"] = [each.as_data() for each in list(self._tensors.values())]
        if record["tensors"] and ledger.run_limit_for is not None:
            note_gap("--limit does not count PyTorch's memory")
        if record["tensors"] and ledger.sanitizer is not None:
            note_gap("the sanitizer cannot guard PyTorch's tensors")
        record["shortages"] = [
            each | {"count": events.failure_counts.get(line, 1)}
            for line, each in dict(events.shortages).items()
        ]
        record["backlog"] = _backlog()
        self.describe_faults(record, is_final=is_final)
        return {each.meter: each.id for each in reversed(accounts) if each.meter is not None}

    def _holders(self) -> dict[StackTotals, Holder]:
        """The final look's, unless most of what a stack grew to had gone by then."""
        earlier = dict(self.events.holders)
        return earlier | {
            stack: holder
            for stack, holder in self._final_holders.items()
            if stack not in earlier or 2 * stack.nbytes >= stack.most or not stack.history.has_risen()
        }

    def describe_faults(self, record: Record, *, is_final: bool) -> None:
        """The part that exit handlers can still change. One of them may close a buffer."""
        events = self.events
        record["damage"] = list(dict(events.damage).values())[:_MAX_LINES]
        record["misuses"] = list(dict(events.misuses).values())[:_MAX_LINES]
        record["finalized"] = sorted(dict(events.finalized).values(), key=lambda each: -each["nbytes"])[:200]
        record["left_open"] = self._left_open() if is_final else ()
        record["is_sanitizing"] = ledger.sanitizer is not None
        record["unread_guards"] = self._unread_guards

    def _left_open(self) -> list[Held]:
        found: dict[Line, Held] = {}
        for each in sorted(self._allocations(), key=lambda each: -each.nbytes):
            if each.state is State.OPEN:
                line, device = each.site.key, each.totals.device.id  # type: ignore[attr-defined]
                holder = self._final_holders.get(each.stack_totals) if each.stack_totals else None
                held = found.setdefault(
                    line, Held(line=line, device=device, count=0, nbytes=0, holder=holder)
                )
                held["count"] += 1
                held["nbytes"] += each.nbytes
        return sorted(found.values(), key=lambda each: -each["nbytes"])[:_MAX_LINES]


def _largest_stacks(held: list[Allocation]) -> dict[StackTotals, list[Allocation]]:
    members: dict[StackTotals, list[Allocation]] = {}
    for each in held:
        if each.stack_totals is not None:
            members.setdefault(each.stack_totals, []).append(each)
    by_size, by_count = [sorted(members, key=key) for key in (lambda s: -s.nbytes, lambda s: -s.count)]
    return {stack: members[stack] for stack in by_size[:_STACKS_SEARCHED] + by_count[:_STACKS_SEARCHED]}


def _backlog() -> Backlog:
    by_line = Counter({line: most for line, (_, most) in observer.backlog().items()})
    most = by_line.pop(-1)
    return Backlog(
        most=most, lines=[(ledger.sites.key_of(line), nbytes) for line, nbytes in by_line.most_common(3)]
    )

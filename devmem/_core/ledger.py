"""The books: bytes by device and source line. The native counters do the sums, and this keeps their rows."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .._native.allocation import external_allocations, track_external
from .._native.counters import DeviceTotals, ProcessTotals, SiteTotals
from .._native.sites import SiteFinder
from .._native.stacks import StackTable
from .errors import fork_error
from .origins import origin_of, waiting_calls
from .weak import live_values

if TYPE_CHECKING:
    from collections.abc import Callable

    from .._native.allocation import Allocation, Keepalive, NativePool
    from .._native.sites import CallSite
    from .backend import DeviceInfo, Meter

Line: TypeAlias = tuple[str, int, str]  # The file, the line's number and the function.

KEEPALIVE_ATTRIBUTE = "_devmem_keepalive"
_LABELS_PER_LINE = 32
_OTHER_LABELS = "(other labels)"
_IDLE_LINES = 1024
_NO_LIMIT = 1 << 62

# While it is set, devmem itself recovers from a failed allocation, which is then nothing to report.
will_retry = ContextVar("devmem_will_retry", default=False)


class Limit(NamedTuple):
    """A limit that refused a request."""

    name: str  # What sets it.
    nbytes: int
    in_use: int


class Misuse(NamedTuple):
    """A call that devmem refused, as it would have used a buffer wrongly."""

    fault: str
    fix: str
    nbytes: int
    made_at: Line


class Account(DeviceTotals):
    """One physical device, shared by every context and pool on it. Or the host memory pinned for one."""

    def __init__(self, process: ProcessTotals, info: DeviceInfo, meter: Meter | None, on_host: bool) -> None:
        super().__init__(process, on_host)
        self.id, self.name = info.id, info.name
        self.capacity, self.largest_allocation = info.total_bytes, info.max_alloc_bytes
        self.meter = meter
        # The one ceiling of `devmem run --limit`, over devmem's pools and the libraries' own memory.
        limit_for = None if on_host else process.run_limit_for
        self.run_limit = _NO_LIMIT if limit_for is None else limit_for(self.capacity)
        self.contexts: dict[object, object] = {}  # For each of devmem's, a key of its native context.
        self.growing = threading.RLock()  # Keeps two threads from growing into the same room.
        self.may_spill = False  # Whether a pool that spills has been made here.
        self.thrashed: Counter[Line] = Counter()  # See `pools/thrashing.py`.
        self._lines: dict[Line, dict[str | None, SiteTotals]] = {}
        self._prune_at = _IDLE_LINES

    def room_under_run_limit(self) -> int:
        """What `devmem run --limit` still allows."""
        return self.run_limit - self.reserved - self.external

    def describe_run_limit(self) -> Limit:
        return Limit("devmem run --limit", self.run_limit, self.in_use + self.external)

    def held_at(self, line: Line) -> int:
        return sum([row.nbytes for row in list(self._lines.get(line, {}).values())])

    def site_totals(self, site: CallSite, label: str | None) -> SiteTotals:
        if len(self._lines) >= self._prune_at:
            self._lines = {line: rows for line, rows in dict(self._lines).items() if _prune(rows)}
            self._prune_at = 2 * len(self._lines) + _IDLE_LINES
        rows = self._lines.setdefault(site.key, {})
        if label not in rows and len(rows) >= _LABELS_PER_LINE and _prune(rows) >= _LABELS_PER_LINE:
            label = _OTHER_LABELS
        return rows.get(label) or rows.setdefault(label, SiteTotals(self, site.key, label))


def _prune(rows: dict[str | None, SiteTotals]) -> int:
    """Drop the rows that hold nothing, and return how many remain."""
    for label, row in dict(rows).items():
        if not row.count:
            row.forgotten = True
            rows.pop(label, None)
    return len(rows)


class Ledger(ProcessTotals):
    def __init__(self) -> None:
        super().__init__(SiteFinder(origin_of))
        self.accounts: dict[str, Account] = {}
        self.pinned_accounts: dict[str, Account] = {}  # By the id of the device.
        self.driver_loaded = False
        # Classes whose objects may have `KEEPALIVE_ATTRIBUTE`, and hide it from the cycle collector.
        self.opaque_holders: set[type] = set()
        # Classes of handles that only their back end can link to an allocation, and how to ask it.
        self.handle_types: dict[type, Callable[[Any], Allocation | None]] = {}
        # Classes of objects that keep others' memory through DLPack, and how to get its address.
        self.borrower_types: dict[type, Callable[[Any], int]] = {}
        # Each of these three also gets the calls that it happened in, unless that was here and now.
        self.on_failure: Callable[[Account, int, Limit | None, list[CallSite] | None], None] | None = None
        self.on_misuse: Callable[[Misuse, list[CallSite] | None], None] | None = None
        self.on_context: Callable[[Account, list[CallSite] | None], None] | None = None
        self._before_tracking = self.sites.site_at(("<before tracking began>", 0, ""))
        self._pools: weakref.WeakValueDictionary[int, NativePool[Any, Any, Any]] = (
            weakref.WeakValueDictionary()
        )

    def check_fork(self) -> None:
        if self.forked:
            raise fork_error()

    def note_failure(
        self, account: Account, nbytes: int, limit: Limit | None = None, calls: list[CallSite] | None = None
    ) -> None:
        if self.on_failure is not None and not will_retry.get():
            self.on_failure(account, nbytes, limit, calls)

    def note_context(self, account: Account, calls: list[CallSite] | None = None) -> None:
        if self.on_context is not None:
            self.on_context(account, calls)

    def count_existing(self, account: Account, nbytes: int, address: int = 0) -> Keepalive:
        """Count memory from before tracking began, for as long as the result lives."""
        return track_external(account, nbytes, address, [self._before_tracking])

    def new_stack_table(self) -> StackTable:
        return StackTable(self.sites, self.peaks, self.clock, partial(waiting_calls, self.sites))

    def allocation_under(self, value: object) -> Allocation | None:
        """For one of the `handle_types`: the allocation that it holds."""
        kind = type(value)
        return next((ask(value) for base, ask in self.handle_types.items() if issubclass(kind, base)), None)

    def account(self, info: DeviceInfo, meter: Meter | None) -> Account:
        known = self.accounts.get(info.id)
        return known or self.accounts.setdefault(info.id, Account(self, info, meter, False))

    def pinned_account(self, device_id: str, host: DeviceInfo) -> Account:
        return self.pinned_accounts.setdefault(device_id, Account(self, host, None, True))

    def all_accounts(self) -> list[Account]:
        return [*self.accounts.values(), *self.pinned_accounts.values()]

    def add_pool(self, pool: NativePool[Any, Any, Any]) -> None:
        self._pools[id(pool)] = pool

    def pools(self, account: Account | None = None) -> list[NativePool[Any, Any, Any]]:
        """The pools of one device, or of all."""
        return [pool for pool in live_values(self._pools) if account is None or pool.totals is account]

    def allocations(self) -> list[Allocation]:
        """Every allocation from a pool, and every external one. Unlike the totals, this costs a step each."""
        return [each for pool in self.pools() for each in pool.allocations()] + external_allocations(self)

    def _after_fork(self) -> None:
        self.forked = self.driver_loaded


ledger = Ledger()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ledger._after_fork)

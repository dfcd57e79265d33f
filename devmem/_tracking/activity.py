"""What tracking has seen on each device, beside the allocations on the books. It needs no NumPy."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._core.ledger import Account, Line

_MAX_THREADS = 64


class LibraryPinned:
    """The host memory that a library's own pool has page-locked."""

    def __init__(self) -> None:
        self.held = self.peak = 0
        self.by_line: Counter[Line] = Counter()  # All that each line has made the pool fetch.

    def add(self, line: Line, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)
        self.by_line[line] += nbytes

    def remove(self, nbytes: int) -> None:
        self.held -= nbytes


class Activity:
    def __init__(self) -> None:
        self.fresh_arrays = self.fresh_array_bytes = 0  # Those that PyOpenCL took straight from the driver.
        self.contexts: dict[object, object] = {}  # For each that is alive, a key of the native context.
        self.threads: dict[str, None] = {}  # The names of those that have allocated, under `devmem run`.
        self.pinned = LibraryPinned()
        # Of the library's own pools: the most that they held, the bytes that each line made them fetch, the
        # sizes of their large blocks by address, and the addresses of the streams that they have served.
        self.pool_peak = 0
        self.pool_growth: Counter[Line] = Counter()
        self.pool_blocks: dict[int, int] = {}
        self.pool_streams: set[int] = set()


_by_account: dict[Account, Activity] = {}


def activity_on(account: Account) -> Activity:
    return _by_account.get(account) or _by_account.setdefault(account, Activity())


def context_count(account: Account) -> int:
    """devmem's contexts, and the native ones that tracking sees and devmem has not adopted."""
    ours, seen = dict(account.contexts), dict(activity_on(account).contexts)
    return len(ours) + len(set(seen.values()) - set(ours.values()))


def note_thread(account: Account) -> None:
    if len(threads := activity_on(account).threads) < _MAX_THREADS:
        threads[thread_name()] = None


def thread_name() -> str:
    # `current_thread()` would leave an entry behind for a thread that `threading` did not start.
    own = threading.get_ident()
    return next((each.name for each in threading.enumerate() if each.ident == own), f"thread {own}")

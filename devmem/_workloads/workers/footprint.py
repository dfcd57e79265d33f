"""How much memory this process holds, by each gauge that can show a leak."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress

from ..._api import trim
from ..._backends.meters import DRM, RESIDENT, all_nvidia_bytes
from ..._core import log
from ..._core.ledger import ledger
from ..._diagnostics.books import books
from ..share.arrays import evict_shares

_OWN_MEMORY = ("RssAnon:", "RssShmem:", "VmSwap:")


def _process_bytes() -> int:
    """Pages of files are left out where the system tells them apart: it can drop those by itself."""
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/self/status", encoding="latin-1") as lines:
            sizes = [int(line.split()[1]) for line in lines if line.startswith(_OWN_MEMORY)]
            if len(sizes) == len(_OWN_MEMORY):
                return sum(sizes) << 10
    return RESIDENT.process_bytes() or 0


def _library_bytes() -> int:
    """What devmem and CuPy's pool hold on devices."""
    return books()._in_use()


def _read() -> list[int]:
    return [_process_bytes(), _library_bytes(), *all_nvidia_bytes(), DRM.process_bytes() or 0]


def _read_tidied() -> list[int]:
    gc.collect()
    trim()
    evict_shares()
    return _read()


def _warn_of_missing_meters() -> None:
    for account in dict(ledger.accounts).values():
        if account.meter is not None and (obstacle := account.meter.obstacle()):
            log.warning(
                "max_growth cannot see a leak in the driver of %s: %s. Use max_tasks.", account.id, obstacle
            )


class Footprint:
    def __init__(self) -> None:
        self._baseline: list[int] = []

    def has_grown(self, limit: int) -> bool:
        """Whether a gauge has risen by `limit` since the first time this was asked.

        Garbage and caches are no reason for a new process, so they go before the answer is yes.
        """
        if not self._baseline:
            self._baseline = _read_tidied()
            _warn_of_missing_meters()
            return not limit
        return self._growth(_read()) >= limit and self._growth(_read_tidied()) >= limit

    def _growth(self, readings: list[int]) -> int:
        return max(now - then for now, then in zip(readings, self._baseline, strict=True))

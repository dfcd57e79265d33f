"""`release_all()`."""

from __future__ import annotations

import sys

from ._api import trim
from ._core import log
from ._core.contexts.pool import registry
from ._core.ledger import ledger
from ._core.ordering import releases
from ._core.pools import leaks
from ._core.sanitizer import damage
from ._core.sanitizer.switch import inspect_everything
from ._core.units import format_bytes
from ._diagnostics.books import books, snapshot
from ._diagnostics.report import forget_idle_lines
from ._diagnostics.snapshot import Snapshot


def release_all() -> Snapshot:
    """Finish queued work and close every buffer, pool and context. Return what was still open.

    Memory under a reachable handle or array is not freed: it is retained, and logged to the ``devmem``
    logger. Adopted contexts and queues stay usable by their owner, and `context()` makes new contexts.
    When all that is done, it raises `CorruptionError` if the sanitizer has found a bad write.

    A call in another thread either completes or raises `ReleasedError`. Old `Context` objects stay closed,
    and inside ``with Pool():`` allocating raises.
    """
    if ledger.forked or sys.is_finalizing():  # The memory goes with the process.
        return books()
    before = snapshot()
    inspect_everything()
    if leaks.is_debugging():
        leaks.log_held("release_all()")
    registry.forget_default()
    checks = [each._shut() for each in registry.open_contexts()]
    try:
        trim()
    except Exception as error:
        log.warning("release_all() could not empty the caches: %s", error)
    for check in checks:
        if check is not None and (problem := check()):
            log.warning("release_all(): %s", problem)
    after = snapshot()
    forget_idle_lines()
    graphs = {each.site.key: holder for each in ledger.allocations() if (holder := releases.holder_of(each))}
    for site in after.sites:
        if site.retained_bytes:
            log.warning(
                "release_all() could not give back %s allocated at %s: %s still holds it",
                format_bytes(site.retained_bytes),
                site._where(),
                graphs.get((site.file, site.line, site.function), "an array or handle"),
            )
    damage.raise_any(damage.unraised())
    return before

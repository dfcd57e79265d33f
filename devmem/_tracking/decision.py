"""`devmem run --limit`: one ceiling for each device, over devmem's pools and the libraries' own memory."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

from .._core.ledger import ledger
from .._core.pools.out_of_memory import explain_run_limit
from .._core.pools.trimming import trim_pools

if TYPE_CHECKING:
    from .._core.errors import OutOfMemoryError
    from .._core.ledger import Account


def admit(account: Account, nbytes: int, error: type[OutOfMemoryError]) -> None:
    """Raise `error` unless a library's own allocation fits, if need be after freeing what can be freed."""
    if nbytes <= account.room_under_run_limit():
        return
    for collects in (False, True):
        if collects:
            gc.collect()
        trim_pools(ledger.pools(account))
        if nbytes <= account.room_under_run_limit():
            return
    ledger.note_failure(account, nbytes, account.describe_run_limit())
    raise error(explain_run_limit(account, nbytes))

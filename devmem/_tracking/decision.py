"""What becomes of an allocation that a library makes by itself. It is the same for every library.

- **Divert:** under the sanitizer, and with `install(pool=True)` if it names no allocator, devmem serves it.
- **Limit:** under `devmem run --limit`, it raises if it does not fit.
- **Count:** otherwise the library serves it, and the hook puts it on the books.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from .._core.ledger import ledger
from .._core.log import note_unguarded
from .._core.pools.host_room import HostShortError
from .._core.pools.out_of_memory import explain_run_limit
from .._core.pools.spilling import give_way
from .._core.pools.trimming import trim_pools

if TYPE_CHECKING:
    from .._core.errors import OutOfMemoryError
    from .._core.ledger import Account


class Request(ABC):
    """One allocation, as a library's adapter describes it."""

    nbytes: int
    is_default = False  # Whether the program has left the choice of allocator to the library.
    error: type[OutOfMemoryError]  # It is the library's own error too.
    unguarded_kinds: str  # The memory for which `divert` gives None, in words.

    @abstractmethod
    def account(self) -> Account: ...

    @abstractmethod
    def divert(self) -> Any:
        """devmem's memory in the form that the library expects. None if that could not stand for it."""

    def cached_bytes(self) -> int:
        """What the library's pool caches, if the request is for one."""
        return 0

    def empty_cache(self) -> None:  # noqa: B027
        """Make that pool give its cache back."""


def decide(request: Request) -> Any:
    """The memory to use in the library's place, or None if the hook should count the library's own."""
    if ledger.diverts(request.is_default) and (memory := request.divert()) is not None:
        return memory
    if ledger.sanitizer is not None:
        note_unguarded(request.unguarded_kinds)
    if ledger.run_limit_for is not None:
        account = request.account()
        _admit(account, request.nbytes, request.error)
        if request.cached_bytes() + request.nbytes > account.room_under_run_limit():
            request.empty_cache()
    return None


def _admit(account: Account, nbytes: int, error: type[OutOfMemoryError]) -> None:
    """Raise `error` unless it fits, if need be after freeing what can be freed."""
    if nbytes <= account.room_under_run_limit():
        return
    host_shortage = ""
    for collects in (False, True):
        if collects:
            gc.collect()
        trim_pools(ledger.pools(account))
        try:
            while give_way(account, nbytes - account.room_under_run_limit()):
                pass
        except HostShortError as short:
            host_shortage = str(short)
        if nbytes <= account.room_under_run_limit():
            return
    ledger.note_failure(account, nbytes, account.describe_run_limit())
    raise error(explain_run_limit(account, nbytes, host_shortage))

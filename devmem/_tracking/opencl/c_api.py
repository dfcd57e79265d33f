"""Has the observer count what any library makes through OpenCL's C API. It needs no PyOpenCL."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ..._backends.opencl.observer import books, native
from ..._core.ledger import ledger
from ..activity import activity_on

if TYPE_CHECKING:
    from contextlib import ExitStack

    from ..._core.ledger import Account
    from ..._native.sites import CallSite


def track(undo: ExitStack) -> None:
    books.start()
    native.track(_context_made)
    undo.callback(_stop)


def _stop() -> None:
    native.track(None)
    native.collect()
    for account in list(ledger.accounts.values()):
        activity_on(account).contexts.clear()


class _ContextToken:
    """The observer keeps it for as long as the program holds a context."""


def _context_made(account: Account, address: int, calls: list[CallSite] | None) -> object:
    token, key, contexts = _ContextToken(), object(), activity_on(account).contexts
    ledger.note_context(account, calls)
    contexts[key] = address
    weakref.finalize(token, contexts.pop, key, None).atexit = False
    return token

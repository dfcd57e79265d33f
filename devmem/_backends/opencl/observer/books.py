"""Starts the observer, and puts what it sees on devmem's books. It needs no PyOpenCL."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import weakref
from typing import TYPE_CHECKING

from ...._core import holds, log
from ...._core.ledger import ledger
from ...._core.units import format_bytes
from ...._native.sites import describe
from . import devices, native

if TYPE_CHECKING:
    from contextlib import ExitStack

    from ...._core.ledger import Account
    from ...._native.sites import CallSite

INVALID_CONTEXT = -34


@functools.cache
def start() -> bool:
    """Says whether the observer can attach on this system."""
    native.listen(ledger, sys.modules[__name__])
    holds.collectors.append(_collect)
    atexit.register(native.stop_reading_frames)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: native.after_fork(ledger.forked))
    return native.start()


def _collect() -> None:
    native.collect()
    for path in native.take_failures():
        log.warning(
            "cannot watch the OpenCL calls of %s. Its memory is not tracked. Before it works on a buffer of "
            "devmem's, call used_on() with its queue.",
            os.fsdecode(path),
        )


def track(undo: ExitStack) -> None:
    """Count what any library allocates by itself, until `undo` closes."""
    start()
    native.track(True)
    undo.callback(_stop_tracking)


def _stop_tracking() -> None:
    native.track(False)
    native.collect()
    for account in list(ledger.accounts.values()):
        account.seen_contexts.clear()


# The native module calls the rest.

account_of = devices.account_of


@functools.lru_cache(4096)
def site_at(file: str, line: int, function: str) -> CallSite:
    return ledger.sites.site_at((file, line, function))


def refused(code: int, nbytes: int, made_at: int, closed_at: int) -> None:
    """A C library's call was refused. It has got only a status code."""
    log.error("an OpenCL call was refused: %s", refusal_text(code, nbytes, made_at, closed_at))


def refusal_text(code: int, nbytes: int, made_at: int, closed_at: int) -> str:
    buffer = f"the {format_bytes(nbytes)} buffer allocated at {describe(*ledger.sites.key_of(made_at))}"
    if code == INVALID_CONTEXT:
        return (
            f"{buffer} is in another OpenCL context than this kernel. Allocate it inside "
            "`with devmem.context(queue):` or with queue=queue, or build the kernel for buf.context.handle."
        )
    end = (
        f"closed at {describe(*ledger.sites.key_of(closed_at))}"
        if closed_at
        else "freed with its last reference"
    )
    return (
        f"{buffer} was {end}, but a kernel's argument or a saved address still points to it. "
        "Keep it open until the last launch, or set the arguments again."
    )


class _ContextToken:
    """The observer keeps it for as long as the program holds a context."""


def context_made(account: Account, address: int, calls: list[CallSite] | None) -> object:
    token, key = _ContextToken(), object()
    account.count_context(calls)
    account.seen_contexts[key] = address
    weakref.finalize(token, account.seen_contexts.pop, key, None).atexit = False
    return token

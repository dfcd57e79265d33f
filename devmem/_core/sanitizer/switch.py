"""Turns the sanitizer on and off, and makes the checks that cover all memory."""

from __future__ import annotations

import atexit
from contextlib import suppress
from typing import Self

from ..errors import CorruptionError
from ..ledger import ledger
from ..settings import switch
from . import damage, quarantine


class Sanitize:
    """What `sanitize()` returns. Leaving its ``with`` block checks all memory, and restores the setting."""

    def __init__(self, previous: bool) -> None:
        self._previous = previous

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        set_sanitizing(self._previous)
        try:
            check_everything()
        except CorruptionError as corruption:
            if error is None:
                raise
            error.add_note(f"The sanitizer also found: {corruption}")


def set_sanitizing(on: bool) -> Sanitize:
    previous = ledger.sanitizer is not None
    ledger.sanitizer = quarantine.serve if on else None
    return Sanitize(previous)


def sanitize_setting() -> bool:
    return switch("DEVMEM_SANITIZE", False)


def inspect_everything() -> int:
    """Returns how many allocations' guards it could not read, as their work was stuck."""
    quarantines = [] if ledger.forked else [pool.policy.quarantine for pool in ledger.pools()]
    return sum([each.inspect_all() for each in quarantines if each is not None])


def check_everything() -> None:
    inspect_everything()
    damage.raise_any(damage.unraised())


@atexit.register
def _log_at_exit() -> None:
    inspect_everything()
    if not ledger.forked:
        damage.log_unraised()


# pytest imports devmem in every run, so a bad value must not raise here. Opening a device raises for it.
with suppress(ValueError):
    set_sanitizing(sanitize_setting())

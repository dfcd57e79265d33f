"""Gives spilled buffers their host memory, and refuses before the host runs short."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import numpy as np

from ..host_memory import HostMemory, host_memory
from ..units import format_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

_RESERVED_SHARE, _MAX_RESERVE = 10, 2 << 30  # What is left to the rest of the program and the system.
# Asking the system costs as much as copying a MiB, so an answer serves for a while.
_MAX_CREDIT, _MAX_AGE = 32 << 20, 0.1


class HostShortError(Exception):
    """Its message says what the host has left."""


def _spare(memory: HostMemory, is_exchange: bool) -> int:
    reserve = min(memory.total // _RESERVED_SHARE, _MAX_RESERVE)
    return memory.available - (reserve // 2 if is_exchange else reserve)


def host_room() -> int:
    """How much more may be spilled."""
    return max(min(_spare(each, False) for each in host_memory()), 0)


class HostRoom:
    """One pool's. Its callers hold the device's lock."""

    def __init__(self) -> None:
        self._credit, self._asked_at = 0, 0.0

    def take(self, nbytes: int, *, is_exchange: bool) -> NDArray[np.uint8]:
        """An uninitialised array, or `HostShortError`.

        In an exchange another buffer is about to leave the host, so half the reserve may be used. Otherwise a
        pool that had filled the host could bring nothing back.
        """
        if nbytes > self._credit or time.monotonic() - self._asked_at > _MAX_AGE:
            tightest = min(host_memory(), key=lambda each: _spare(each, is_exchange))
            if nbytes > _spare(tightest, is_exchange):
                raise HostShortError(
                    f"{tightest.owner} has only {format_bytes(tightest.available)} of its "
                    f"{format_bytes(tightest.total)} of memory left"
                )
            self._credit, self._asked_at = min(_spare(tightest, False) // 2, _MAX_CREDIT), time.monotonic()
        self._credit -= nbytes
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise HostShortError(f"the system refused {format_bytes(nbytes)} more of host memory") from None

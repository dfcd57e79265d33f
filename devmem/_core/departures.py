"""Segments on their way back to the driver, which keeps them until the work queued on them ends."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .backend import all_done
from .leaks import logger
from .sizes import format_bytes

if TYPE_CHECKING:
    from .backend import Fence
    from .heap import Heap
    from .ledger import Account


class Departure:
    def __init__(self, heap: Heap, memory: Any, size: int, fences: list[Fence]) -> None:
        self.heap = heap
        self.size = size
        self.fences = fences
        self._memory = memory
        self._logged = False

    def free(self) -> None:
        """Hand the segment to the driver. A failure is logged, and tried again by `outstanding`."""
        memory, self._memory = self._memory, None
        if memory is not None:
            try:
                self.heap.device.free(memory, self.fences)
            except Exception as error:
                self._memory = memory
                if not self._logged:
                    self._logged = True
                    device = self.heap.account.id
                    logger.warning("could not give %s back to %s: %s", format_bytes(self.size), device, error)
                return
        # Older ones are looked at too, so that the list stays short when nothing else reads it.
        for departure in {self, *self.heap.account.departures[:2]}:
            departure.forget_if_gone(0.0)

    def forget_if_gone(self, timeout: float) -> None:
        if self._memory is None and all_done(self.fences, timeout):
            with suppress(ValueError):  # Another thread was first.
                self.heap.account.departures.remove(self)


def outstanding(account: Account, patience: float = 0.0) -> list[Departure]:
    """The segments that the driver still holds, after waiting up to `patience` seconds for them."""
    for departure in list(account.departures):
        departure.free()
        departure.forget_if_gone(patience)
        if departure in account.departures:
            patience = 0.0
    return list(account.departures)

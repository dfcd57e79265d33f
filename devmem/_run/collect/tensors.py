"""Follows PyTorch's tensors. No hook sees them, so PyTorch's own exact figures are sampled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._backends import pytorch
from ..._native.history import History
from ..._native.interrupts import call_in_main_thread
from ..record import TensorHolder, Tensors
from .holders import holders_of_tensors

if TYPE_CHECKING:
    from .holders import SearchBudget

_FIRST_SEARCH = 16  # Tensors. There is another search each time that their number has doubled.


class TensorWatch:
    """One device's."""

    def __init__(self, device: str, budget: SearchBudget, allocations: int) -> None:
        self._device, self._budget = device, budget
        self._history = History()
        self._first = allocations
        self._search_at = _FIRST_SEARCH
        self._holders: list[TensorHolder] = []
        self._searched_count = 0

    def add(self, usage: pytorch.Usage) -> None:
        if usage.allocations > max(self._history.last, self._first):
            self._history.add(usage.allocations, usage.tensor_count, usage.in_use)
        if usage.tensor_count >= self._search_at and self._budget.allows():
            self._search_at = 2 * usage.tensor_count
            # A search refers to all that it meets. Beside a running loop it would keep that loop's
            # temporaries.
            call_in_main_thread(self.search)

    def search(self, crash: BaseException | None = None) -> None:
        """What a function holds is gone once it returns, so the search that found the most is kept."""
        with self._budget.spend():
            found = holders_of_tensors(self._device, crash)
        if (count := sum(each["tensor_count"] for each in found)) >= self._searched_count:
            self._holders, self._searched_count = found, count

    def as_data(self) -> Tensors:
        return Tensors(
            device=self._device,
            allocations=max(self._history.last - self._first, 0),
            history=self._history.stretches(),
            holders=self._holders,
        )

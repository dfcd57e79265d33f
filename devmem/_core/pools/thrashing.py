"""When spilled buffers count as going back and forth, and what reports say of that. It needs no NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._native.sites import describe
from ..units import format_bytes

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from ..ledger import Line

_USUAL_RETURNS = 2  # A history comes back once for each pass over it.


def note_return(allocation: Allocation) -> None:
    allocation.returns += 1
    if allocation.returns > _USUAL_RETURNS:
        allocation.pool.policy.account.thrashed[allocation.site.key] += allocation.nbytes


def describe_thrashing(line: Line, nbytes: int) -> str:
    return (
        f"Buffers from {describe(*line)} go back and forth between the device and the host: "
        f"{format_bytes(nbytes)} came back for the third time or later. "
        "Raise the pool's limit, or use fewer of them in each step."
    )

"""What is alive at the moment when the most is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from .._backends import pytorch
from .._core.ledger import ledger
from .._core.ordering import releases
from .._core.units import format_bytes
from .._native.counters import SiteTotals
from .._tracking.switch import keep_tracking
from .snapshot import Site, list_sites, sum_sites

if TYPE_CHECKING:
    from .._native import peaks


class Peak:
    """What `peak()` returns. Its figures can be read during its ``with`` block, and are final after it."""

    def __init__(self) -> None:
        self._following: peaks.Peak | None = None
        self._result: tuple[int, tuple[Site, ...]] | None = None

    def __enter__(self) -> Self:
        if self._following is not None:
            raise RuntimeError("this peak's block has not ended. Call devmem.peak() for each block.")
        releases.catch_up()  # What a C library did earlier must not count as done inside.
        self._following = ledger.follow_peak()
        return self

    def __exit__(self, *exception: object) -> None:
        self._result, self._following = self._read(), None

    def _read(self) -> tuple[int, tuple[Site, ...]]:
        if (following := self._following) is not None:
            releases.catch_up()
            nbytes, shares = following.shares()
            return nbytes, sites_among(shares)
        if self._result is None:
            raise RuntimeError("a peak has figures only once it is entered: `with devmem.peak() as top:`.")
        return self._result

    @property
    def nbytes(self) -> int:
        """The most that was held at once, on all devices together."""
        return self._read()[0]

    @property
    def sites(self) -> tuple[Site, ...]:
        """What each line held at that moment, largest first."""
        return self._read()[1]

    def __str__(self) -> str:
        nbytes, sites = self._read()
        lines = [f"{format_bytes(nbytes)} at the peak", *list_sites(sites)]
        if pytorch.pools():
            lines.append(
                "That leaves out PyTorch's tensors. torch.cuda.max_memory_allocated() has their peak."
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        is_entered = self._following is not None or self._result is not None
        return f"<Peak {format_bytes(self.nbytes) if is_entered else 'not entered'}>"


def sites_among(shares: list[tuple[peaks.Tally, int, int, int, int]]) -> tuple[Site, ...]:
    return sum_sites(
        (Site(*row.key, row.label, nbytes - retained_bytes, count - retained_count, retained_bytes), 1)
        for row, count, nbytes, retained_count, retained_bytes in shares
        if isinstance(row, SiteTotals) and not row.device.on_host
    )


def peak() -> Peak:
    """A ``with`` block that finds the most device memory held at once, and the lines that held it then.

    The result has `nbytes` and `sites`, and prints as a table. The figures are exact. They cover all threads
    and all tracked memory, with what was already held when the block began. Blocks may nest.
    It turns tracking on, which then stays on.
    """
    keep_tracking()
    return Peak()

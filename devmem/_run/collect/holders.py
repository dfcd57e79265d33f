"""Searches for holders, within a share of the program's time."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar, cast

from ..._diagnostics.holders.naming import Holders, find_holders
from ..._diagnostics.holders.tensors import tensor_holders
from ..record import Holder, TensorHolder
from .errors import contained

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..._native.allocation import Allocation

K = TypeVar("K")

_SECONDS, _SHARE = 0.25, 0.02
LONG_SEARCH = 1.3  # Seconds, for a failed allocation and for the final look.


class SearchBudget:
    """For the searches while the program runs."""

    def __init__(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0

    def allows(self) -> bool:
        return self._spent <= _SECONDS + _SHARE * (time.monotonic() - self._began)

    @contextmanager
    def spend(self) -> Iterator[float]:
        """Gives the seconds that one search may take."""
        began = time.monotonic()
        try:
            yield _SECONDS
        finally:
            self._spent += time.monotonic() - began


_find_holders = contained("search for holders")(find_holders)
_tensor_holders = contained("search for the holders of tensors")(tensor_holders)


def search(
    groups: dict[K, list[Allocation]], seconds: float, crash: BaseException | None = None
) -> dict[K, Holders]:
    return _find_holders(groups, seconds=seconds, crash=crash) or {}


def as_data(found: Holders, *, is_from_earlier: bool = False) -> Holder:
    return Holder(
        name=found.name, nbytes=found.nbytes, accident=found.accident, advice=found.advice, cycle=found.cycle,
        paths=found.lines, is_from_earlier=is_from_earlier,
    )  # fmt: skip


def holders_of(
    groups: dict[K, list[Allocation]],
    *,
    seconds: float = LONG_SEARCH,
    crash: BaseException | None = None,
    is_from_earlier: bool = False,
) -> dict[K, Holder]:
    found = search(groups, seconds, crash)
    return {key: as_data(each, is_from_earlier=is_from_earlier) for key, each in found.items()}


def holders_of_tensors(device: str, crash: BaseException | None = None) -> list[TensorHolder]:
    found = [each for each in _tensor_holders(crash) or () if each.device == device]
    return [cast("TensorHolder", each._asdict()) for each in found[:20]]

"""Bad writes that were found: their wording, and who has been told of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._native.sites import describe
from .. import log
from ..errors import CorruptionError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from numpy.typing import NDArray

    from ..._native.allocation import Allocation
    from ..._native.sites import CallSite
    from ..ledger import Account

_MAX_KEPT, _MAX_SHOWN = 100, 5


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Damage:
    def __init__(self, text: str, allocation: Allocation, nbytes: int, account: Account) -> None:
        self.text = text
        self.line = allocation.site.key
        self.nbytes = nbytes
        self.account = account
        self.was_raised = self.was_logged = False


listeners: list[Callable[[Damage], None]] = []  # Each is told of all damage, perhaps from a finalizer.
_unraised: list[Damage] = []


def record(damage: Damage, *, is_awaited: bool) -> None:
    """`is_awaited` says that the call in progress will raise it. Other damage is logged at once."""
    is_repeat = any(each.line == damage.line and each.was_logged for each in list(_unraised))
    if len(_unraised) < _MAX_KEPT:
        _unraised.append(damage)
        if not is_awaited and not is_repeat:
            _log(damage)
    for listener in list(listeners):
        listener(damage)


def _log(damage: Damage) -> None:
    damage.was_logged = True
    log.error("CorruptionError: %s", damage.text)


def log_unraised() -> None:
    for damage in {each.line: each for each in reversed(_unraised)}.values():
        if not damage.was_logged:
            _log(damage)


def unraised(account: Account | None = None) -> list[Damage]:
    return [each for each in list(_unraised) if account is None or each.account is account]


def raise_any(found: Iterable[Damage]) -> None:
    """Raise one error for all of these that no error has told of yet."""
    fresh = [each for each in found if not each.was_raised]
    if not fresh:
        return
    for each in fresh:
        each.was_raised = True
    _unraised[:] = [each for each in list(_unraised) if not each.was_raised]
    texts = list(dict.fromkeys(each.text for each in fresh))
    more = [f"And {len(texts) - _MAX_SHOWN} more."] * (len(texts) > _MAX_SHOWN)
    raise CorruptionError("\n".join(texts[:_MAX_SHOWN] + more))


def place(site: CallSite) -> str:
    return describe(*site.key).removesuffix(f" in {site.key[2]}")


class Writes(NamedTuple):
    """Changed bytes, counted in whole elements. The indices start from the buffer's first element."""

    nbytes: int
    first: int
    last: int

    @classmethod
    def at(cls, offsets: NDArray[np.intp], itemsize: int) -> Writes:
        # Some bytes of a written element may equal the pattern by chance, or as `x *= 2` leaves them alone.
        indices = offsets // itemsize
        elements = 1 + int(np.count_nonzero(np.diff(indices)))
        return cls(1 if len(offsets) == 1 else elements * itemsize, int(indices[0]), int(indices[-1]))

    def then(self, later: Writes) -> Writes:
        return Writes(self.nbytes + later.nbytes, self.first, later.last)


def wording(
    allocation: Allocation, layout: Layout | None, writes: Writes, taken_at: CallSite | None, *, is_cut: bool
) -> str:
    """`is_cut` says that the writes reach the guard's far end, and so may go on beyond it."""
    kind = f"{allocation.nbytes:,}-byte" if layout is None else f"{layout.dtype} {layout.shape}"
    label = f" {allocation.label!r}" if allocation.label else ""
    buffer = f"the {kind} buffer{label} from {place(allocation.site)}"
    one, many = ("byte", "bytes") if layout is None else ("index", "indices")
    flat = "flat " if layout is not None and len(layout.shape) > 1 else ""
    span = (
        f"{one} {writes.first}" if writes.first == writes.last else f"{many} {writes.first} to {writes.last}"
    )
    itemsize = 1 if layout is None else layout.dtype.itemsize
    if writes.first < 0:
        where, advice = f"before the start of {buffer}", "Check the kernel's indices, and any offset in them."
    elif writes.first * itemsize >= allocation.nbytes:
        where, advice = f"past the end of {buffer}", "Check the launch size, and the kernel's bounds test."
    else:
        end = f"closed at {place(allocation.closed_at)}" if allocation.closed_at else "freed"
        where = f"to {buffer} after it was {end}"
        advice = "A kernel or a raw address still points to it. Keep it open, or set the arguments again."
    amount = "1 byte was" if writes.nbytes == 1 else f"{writes.nbytes:,} bytes were"
    taken = f"Its data was last taken at {place(taken_at)}. " if taken_at else ""
    return f"{'At least ' * is_cut}{amount} written {where}, at {flat}{span}.\n{taken}{advice}"

"""Whether memory that no hook sees kept growing. The finding names the lines that were running as it rose."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.units import format_bytes
from ..._native.sites import describe
from ..report import Finding, finding

if TYPE_CHECKING:
    from ..record import Loss, Untracked

_WORTH_NAMING = 32 << 20
_REPEATS = 6


def keeps_losing(loss: Loss, now: float) -> bool:
    # A rise inside CuPy or PyOpenCL may be freed buffers that queued work still holds. Those go when the
    # queue catches up, so there only what is left now counts.
    lost = loss["nbytes"] if loss["is_in_plumbing"] else loss["at_last_rise"]
    overall = loss["last_level"] - loss["first_level"]
    if min(lost, overall) < _WORTH_NAMING or overall < lost / 4 or lost < 1.5 * loss["crest"]:
        return False
    if _has_levelled_off(loss, lost):
        return False
    is_repeated = loss["repeats"] >= _REPEATS or (loss["samples"] >= _REPEATS and loss["is_in_loop"])
    span = loss["last"] - loss["first"]
    return (
        is_repeated and loss["last_seen"] - loss["last"] <= span / 2 and now - loss["last"] <= max(span, 0.25)
    )


def _has_levelled_off(loss: Loss, lost: int) -> bool:
    """Whether nearly all of the loss was there half way through the time that its stack ran.

    A first call may take much memory for good, as when a driver starts its compiler. The temporaries of
    later calls then look like further rises, though the loss no longer grows.
    """
    nearly_all = lost - min(lost / 4, _WORTH_NAMING / 2)
    half_way = (loss["first"] + loss["last_seen"]) / 2
    return any(size >= nearly_all and since < half_way for size, since in loss["floors"])


def untracked_growth(meter: Untracked, now: float) -> Finding | None:
    losses = [each for each in meter["losses"] if keeps_losing(each, now)]
    if not losses:
        return None
    if meter["is_whole_card"]:
        caveat = "The figure is the whole card's, so another process may be the cause."
    elif meter["counts_host_memory"]:
        caveat = "On a CPU device that includes host memory, apart from NumPy's arrays."
    else:
        caveat = "The figure is the driver's, for this process."
    overall = max(loss["last_level"] for loss in losses) - min(loss["first_level"] for loss in losses)
    nbytes = min(sum(loss["at_last_rise"] for loss in losses), overall)
    lines = [
        f"untracked memory kept growing on {meter['device']}, by {format_bytes(nbytes)}, "
        f"mostly during {_path(losses[0])}",
        f"It was not allocated through CuPy, OpenCL or devmem, so a library or the driver holds it. {caveat}",
        "Drop or free what that call makes. If the loss is inside the library, run each step in "
        "devmem.isolated() or in devmem.Workers(max_growth=...).",
        *[
            f"It also rose by {format_bytes(each['at_last_rise'])} during {_path(each)}"
            for each in losses[1:4]
        ],
    ]
    return finding("untracked_growth", lines, losses[0]["calls"][0], nbytes, meter["device"])


def _path(loss: Loss) -> str:
    return ", called from ".join(describe(*line) for line in loss["calls"][:4])

"""Which call stacks kept growing over a run, and whether PyTorch's tensors did.

The rule for one history is in `_diagnostics/growth.py`. This adds what only the whole run shows: where a loop
ended, and whether the program went on from there.
"""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, NamedTuple

from ..._core.units import format_bytes, format_rate, plural
from ..._diagnostics.growth import ENOUGH, bytes_per_step, keeps_growing
from ..._diagnostics.places import describe_stack
from ..._native.sites import describe
from ..report import Finding, absorb, finding

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..record import Holder, Line, Record, Stack, TensorHolder, Tensors

_RARE_SPAN = 40
_SHOWN_FROM = 8  # A stack that rose this often and never fell is shown, even if it is not judged to grow.
_FEWEST_LAUNCHES = 16  # That show a program to have gone on.
_FEWEST_SAMPLES = 5
_MAX_FINDINGS = 10
STORE_LESS = "Store .get() of each result and not the device array, or bound the container."
_EVER_LARGER = (
    "Each array there is larger than the last. Check what makes its shape grow, such as a concatenation."
)
CLOSE_IT = "Use it in a `with` block or a devmem.scope(), or call close()."
KEEP_FEWER_TENSORS = (
    "Keep .item() or .detach().cpu() of each result. A kept tensor also keeps its autograd graph."
)


class Rise(NamedTuple):
    """A stack that kept growing, or at least rose and never fell."""

    stack: Stack
    rate: float  # Bytes per allocation.
    keeps_growing: bool
    is_recent: bool  # Whether it was still rising near the end.


def rises_in(record: Record, *, is_running: bool = False) -> list[Rise]:
    """The largest first. With `is_running`, only what is growing at this moment counts as growing."""
    found = [_rise_of(stack, record, is_running) for stack in record["stacks"] if stack["history"]]
    return sorted(filter(None, found), key=lambda rise: -rise.stack["most"])


def _rise_of(stack: Stack, record: Record, is_running: bool) -> Rise | None:
    history, steps, end = stack["history"], stack["steps"], record["steps"]
    was_freed = stack["count"] < min(stretch[1] for stretch in history[len(history) // 2 :]) / 2
    # Memory that was freed since is excused in two cases: a comprehension was only building its result, or a
    # reference cycle held it, which is a finding of its own.
    if was_freed and (is_running or stack["collected_count"] or stack["is_in_comprehension"]):
        return None
    rate = bytes_per_step(history, stack["stride"]) * steps / stack["allocations"]
    first, last = history[0][0], stack["last_step"]
    # A stack that seldom allocates may be silent long before its loop ends. So the loop is taken to last
    # until the last step of any busy stack that was already running by then.
    beside = bisect.bisect_right(record["loops"], (last, end))
    loop_end = max(last, record["loops"][beside - 1][1] if beside else 0)
    span = loop_end - first
    has_gone_on = end - loop_end > span / 2 or _has_launched_on(stack, record)
    is_rare = span >= max(_RARE_SPAN, 4 * steps)
    can_be_judged = rate and not has_gone_on and (steps >= ENOUGH or is_rare)
    if can_be_judged and keeps_growing(history, steps, loop_end, is_running=is_running):
        return Rise(stack, rate, True, True)
    if rate and steps >= _SHOWN_FROM and stack["count"] == stack["allocations"]:
        is_recent = end - last <= (last - first) / 8 and not _has_launched_on(stack, record)
        return Rise(stack, rate, False, is_recent)
    return None


def _has_launched_on(stack: Stack, record: Record) -> bool:
    """Whether the program went on launching kernels, for half as long again as the stack had allocated."""
    during, after = stack["last_launch"] - stack["first_launch"], record["launches"] - stack["last_launch"]
    return after >= _FEWEST_LAUNCHES and after > during / 2


def place_of(stack: Stack) -> str:
    return describe_stack(stack["line"], stack["callers"], stack["library"])


def held_by(holder: Holder | None) -> str:
    return f"held by {holder['name']}" if holder and holder["name"] else ""


def has_a_name(holder: Holder | None) -> bool:
    return holder is not None and bool(holder["name"]) and holder["accident"] != "compiled code"


def advice_for(holder: Holder | None, library: str = "") -> str:
    """For memory that should not have been kept. Empty if nothing more than its holder is known."""
    if library and not has_a_name(holder):
        return f"Release or drop what that call makes. If you do, the leak is inside {describe(library)}."
    return holder["advice"] if holder else ""


def growth_findings(record: Record, rises: list[Rise]) -> list[tuple[Finding, set[Line]]]:
    """Each with the lines that allocated. Those that one holder or C library keeps are one."""
    growing = [rise for rise in rises if rise.keeps_growing]
    guilty = {id(rise.stack) for rise in growing}
    innocent = {
        line
        for stack in record["stacks"]
        if id(stack) not in guilty
        for line in (stack["line"], *stack["callers"])
    }
    still_open = {each["line"] for each in record["left_open"]}
    found: dict[object, tuple[Finding, set[Line]]] = {}
    for rise in growing:
        stack, holder = rise.stack, rise.stack["holder"]
        advice = CLOSE_IT if stack["line"] in still_open else STORE_LESS
        is_one_array = stack["history"][-1][1] <= stack["history"][0][1] + 2
        new = _growth(rise, innocent, _EVER_LARGER if is_one_array else advice)
        key = holder["name"] if holder and has_a_name(holder) else stack["library"] or id(stack)
        first, lines = found.setdefault(key, (new, set()))
        if first is not new:
            text = f"It also kept {format_bytes(stack['most'])} from {place_of(stack).rstrip(',')}."
            absorb(first, new, text if len(lines) < _MAX_FINDINGS else "")
            first["bytes"] += new["bytes"]
        lines.add(stack["line"])
    return list(found.values())[:_MAX_FINDINGS]


def _growth(rise: Rise, innocent: set[Line], usual_advice: str) -> Finding:
    stack, holder = rise.stack, rise.stack["holder"]
    # A helper that other callers use without leaking is not where the mistake is.
    own = [line for line in (stack["line"], *stack["callers"]) if line not in innocent]
    freed = ", until its function returned" * (stack["nbytes"] < stack["history"][-1][2] / 2)
    lines = [
        f"{place_of(stack)} kept growing on {stack['device']}: to {format_bytes(stack['most'])}, "
        f"by {format_rate(rise.rate)} for each of its {plural(stack['allocations'], 'allocation')}",
        f"It was {held_by(holder)}{freed}." if held_by(holder) else "devmem found no variable that holds it.",
        advice_for(holder, stack["library"]) or usual_advice,
    ]
    line = own[0] if own else stack["line"]
    return finding("growth", lines, line, stack["most"], stack["device"])


# PyTorch's tensors.


class TensorRise(NamedTuple):
    device: str
    nbytes: int  # By how much they grew.
    held: int
    holder: TensorHolder | None


def tensor_rise(tensors: Tensors, *, is_running: bool = False) -> TensorRise | None:
    """Their figure is sampled, and its one history goes on after a loop. So it is judged up to its top."""
    history = tensors["history"]
    if len(history) < _FEWEST_SAMPLES:
        return None
    top = max(range(len(history)), key=lambda index: (history[index][1:3], index * is_running))
    first, end = history[0][0], history[-1][0]
    loop_end = end if is_running else history[top][0]
    climb, span = history if is_running else history[: top + 1], loop_end - first
    holder = chief_of(tensors["holders"])
    if span < ENOUGH or end - loop_end > span / 2 or (holder and holder["is_model"]):
        return None
    if not keeps_growing(climb, span, loop_end, is_running=is_running):
        return None
    return TensorRise(tensors["device"], climb[-1][2] - min(each[2] for each in climb), climb[-1][2], holder)


def chief_of(holders: Sequence[TensorHolder]) -> TensorHolder | None:
    """The likeliest to be what grows. A loop's latest temporary can be larger, but is only one tensor."""
    many = [each for each in holders if each["tensor_count"] >= _SHOWN_FROM]
    # A loss keeps its whole graph, so its own size means little.
    ranked = [each for each in many if not each["is_model"]] or [
        each for each in holders if each["has_graphs"] and not each["is_model"]
    ]
    return max(ranked or many, key=lambda each: (each["has_graphs"], each["nbytes"]), default=None)


def tensors_held_by(holder: TensorHolder) -> str:
    count, graphs = (
        plural(holder["tensor_count"], "tensor"),
        " and their autograd graphs" * holder["has_graphs"],
    )
    return f"{count} of {format_bytes(holder['nbytes'])} in all{graphs}, held by {holder['name']}"


def tensor_finding(rise: TensorRise) -> Finding:
    holder = rise.holder
    line = holder["line"] if holder else None
    lines = [
        f"PyTorch's tensors kept growing on {rise.device}, by {format_bytes(rise.nbytes)}"
        + (f", in {holder['name']}" if holder else ""),
        f"A search found {tensors_held_by(holder)}{f'. {describe(*line)} adds to it' if line else ''}."
        if holder
        else "The figure is PyTorch's own. devmem found no variable that holds them.",
        (holder and holder["advice"]) or KEEP_FEWER_TENSORS,
    ]
    return finding("growth", lines, line, rise.nbytes, rise.device)


def tensor_doubt(tensors: Tensors) -> str:
    """For tensors that piled up between too few samples to judge."""
    history, holder = tensors["history"], chief_of(tensors["holders"])
    if holder is None or holder["is_model"] or holder["tensor_count"] < ENOUGH:
        return ""
    rises = sum(b[1] > a[1] for a, b in itertools.pairwise(history))
    has_gone_on = any(
        2 * (history[-1][0] - each[0]) > each[0] and each[1] >= history[-1][1] for each in history
    )
    if rises >= 2 * _FEWEST_SAMPLES or has_gone_on:
        return ""
    return f"PyTorch's tensors rose too fast to be judged: {tensors_held_by(holder)}"

"""The finding for a failed allocation. Its first line is the request, and the next two are the cause and its fix."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from ..._core.units import format_bytes, plural
from ..._diagnostics.places import describe_stack
from ..._native.sites import describe
from ..report import Finding, absorb, finding
from . import waste
from .growth import KEEP_FEWER_TENSORS, advice_for, chief_of, held_by, tensors_held_by

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from ..record import Card, Device, Held, Line, Record, Shortage

_LINES_SHOWN, _THREADS_SHOWN = 3, 6
_MESSAGE_LENGTH = 70
_IN_PIECES = "work on it in pieces, as devmem.batches() does"
_KEEP_LESS = "Keep less on the device: store results with .get(), drop arrays when done, or work in pieces."


class Cause(NamedTuple):
    name: str
    evidence: str
    fix: str
    lines: Collection[Line] = ()  # Those whose memory it is.
    symptoms: Collection[str] = ()  # The kinds of finding on this device that say the same.


def out_of_memory(record: Record, growing: Collection[Line]) -> list[tuple[Finding, Cause]]:
    """`growing` are the lines that kept growing. Failures with one cause on one device are one finding."""
    found: dict[tuple[str, str], tuple[Finding, Cause]] = {}
    for shortage in record["shortages"]:
        inquiry = _Inquiry(shortage, record, growing)
        cause = inquiry.cause()
        lines = [inquiry.headline(), cause.evidence, cause.fix, *inquiry.other_facts(cause)]
        place = shortage["waiter"] or shortage["line"]
        new = finding("out_of_memory", lines, place, shortage["nbytes"], shortage["device"])
        first, _ = found.setdefault((shortage["device"], cause.name), (new, cause))
        if first is not new:
            absorb(first, new, f"For the same reason, {_request(shortage)}.")
    return list(found.values())


def _request(shortage: Shortage) -> str:
    place = describe_stack(shortage["line"], (), shortage["waiter"], shortage["library"])
    if not shortage["nbytes"]:
        return f"{place} failed with {textwrap.shorten(shortage['message'], _MESSAGE_LENGTH, placeholder='...')!r}"
    times = f", {plural(shortage['count'], 'time')}" * (shortage["count"] > 1)
    return f"{place} asked for {format_bytes(shortage['nbytes'])}{times}"


class _Inquiry:
    """Weighs the possible causes of one shortage. Each `_cause` method gives None unless its cause applies."""

    def __init__(self, shortage: Shortage, record: Record, growing: Collection[Line]) -> None:
        self.shortage, self.record, self.growing = shortage, record, growing
        self.device: Device | None = next(
            (d for d in record["devices"] if d["id"] == shortage["device"]), None
        )
        self.request, self.in_use = shortage["nbytes"], shortage["in_use"]
        self.cached = sum(each["cached"] for each in shortage["caches"])
        self.size = shortage["limit"][1] if shortage["limit"] else shortage["total_bytes"]
        self.chiefs = _held_by_the_chief(shortage["held"])
        self.chief_bytes = sum(map(_share, self.chiefs))
        self.is_growing = any(each["line"] in growing for each in self.chiefs)

    def headline(self) -> str:
        shortage = self.shortage
        if shortage["limit"]:
            name, size, in_use = shortage["limit"]
            state = f"{format_bytes(in_use)} of the {format_bytes(size)} limit is in use, the limit {name}"
        elif shortage["free_bytes"] is not None:
            state = f"{format_bytes(shortage['free_bytes'])} of {format_bytes(self.size)} was free"
        else:
            state = f"{format_bytes(self.in_use)} of {format_bytes(self.size)} was held"
        if shortage["library"] and self.request <= shortage["largest"] and not shortage["limit"]:
            state += f", and the device's largest buffer is {format_bytes(shortage['largest'])}"
        return f"out of memory on {shortage['device']}: {_request(shortage)}. {state}."

    def cause(self) -> Cause:
        # An accident, such as a saved traceback, is a surer cause than any that only sizes suggest.
        is_accident = bool(self.chiefs and advice_for(self.chiefs[0]["holder"])) and not self._temporaries()
        return (
            self._too_large()
            or self._someone_else()
            or self._cache()
            or self._backlog()
            or self._tensors()
            or (self._held() if is_accident and 2 * self.chief_bytes >= self.in_use else None)
            or self._temporaries()
            or self._idle_card()
            or self._held()
        )

    def _too_large(self) -> Cause | None:
        fix = f"Check the shapes on that line, as broadcasting multiplies them. Or {_IN_PIECES}."
        largest, limit = self.shortage["largest"], self.shortage["limit"]
        if limit and self.request > self.size:
            evidence = f"The request alone is more than the {format_bytes(self.size)} limit."
            return Cause(
                "request", evidence, f"Raise the limit, or check the shapes on that line, or {_IN_PIECES}."
            )
        if limit or self.request <= min(largest, self.size):
            return None
        what = "the device's largest buffer, which is" if largest < self.size else "the device's"
        return Cause(
            "request", f"The request alone is more than {what} {format_bytes(min(largest, self.size))}.", fix
        )

    def _someone_else(self) -> Cause | None:
        free, untracked = self.shortage["free_bytes"], self.shortage["untracked"]
        ours = self.in_use + self.cached
        theirs = (untracked or 0) if free is None else self.size - free - ours
        if self.shortage["limit"] or theirs < max(ours, self.size / 4):
            return None
        if untracked is None:
            who, fix = (
                "another library or process",
                "nvidia-smi lists the processes. Stop the one that has it, choose another card, or have that library free its memory.",
            )
        elif 2 * untracked > theirs:
            who, fix = (
                "another library in this process",
                "Have that library free what it holds or caches, or run it in a process of its own.",
            )
        else:
            who, fix = "other processes", "nvidia-smi lists them. Stop one, or choose another card."
        evidence = f"{format_bytes(theirs)} of the card belonged to something else: {who}. The program's own arrays had only {format_bytes(self.in_use)}."
        return Cause("someone else", evidence, fix, symptoms=["untracked_growth"])

    def _cache(self) -> Cause | None:
        shortage, device = self.shortage, self.device
        room = (
            self.size - self.in_use - self.cached
            if shortage["free_bytes"] is None or shortage["limit"]
            else shortage["free_bytes"]
        )
        has_the_room = (
            self.cached + room >= self.request and 4 * self.cached >= self.in_use and not self.is_growing
        )
        if not self.cached or not (has_the_room or self.cached > max(self.in_use, self.request)):
            return None
        cache = max(shortage["caches"], key=lambda each: each["cached"])
        owner, empty, peak = cache["owner"], cache["how_to_empty"], self.record["peak"]["nbytes"]
        evidence = f"{format_bytes(cache['cached'])} was only in the cache of {owner}'s pool."
        fix = f"Call {empty} before this line. No library empties another pool's cache by itself."
        blocks = [each for each in shortage["kept_blocks"] if each["owner"] == owner]
        if blocks and 2 * sum(each["kept_bytes"] for each in blocks) >= cache["cached"]:
            line, own = blocks[0]["line"], format_bytes(blocks[0]["own_bytes"])
            evidence += f" It could not go back, as {own} from {describe(*line)} lay inside its blocks."
            fix = (
                waste.how_to_free_blocks(line, empty)
                if owner != "devmem"
                else ("Allocate long-lived buffers before the temporary ones, or from a Pool of their own.")
            )
        elif device and owner == device["hooked_library"] and cache["cached"] > 2 * peak:
            reason, fix = waste.why_it_hoards(device, cache["cached"], peak)
            evidence += f" {reason}"
        elif device and owner == device["hooked_library"] and cache["in_use"]:
            fix = f"Call {empty} after dropping large arrays, before small ones are cut from their blocks. Or run with --pool."
        return Cause("cache", evidence, fix, symptoms=["library_cache"])

    def _backlog(self) -> Cause | None:
        if (nbytes := self.shortage["backlog"]) <= max(self.in_use, self.request):
            return None
        evidence = f"{format_bytes(nbytes)} had been released, but queued work still kept it."
        return Cause("backlog", evidence, waste.FINISH, symptoms=["backlog"])

    def _tensors(self) -> Cause | None:
        nbytes = sum(each["in_use"] for each in self.shortage["caches"] if each["owner"] == "PyTorch")
        if 2 * nbytes <= self.in_use:
            return None
        holders = self.shortage["tensor_holders"]
        holder = chief_of(holders) or next(iter(holders), None)
        evidence = (
            f"PyTorch's tensors had {format_bytes(nbytes)}{f': {tensors_held_by(holder)}' if holder else ''}."
        )
        fix = "Drop those tensors when you are done with them, and then call torch.cuda.empty_cache()."
        if holder and holder["tensor_count"] > 1 and not holder["is_model"]:
            fix = KEEP_FEWER_TENSORS
        return Cause("tensors", evidence, (holder and holder["advice"]) or fix)

    def _temporaries(self) -> Cause | None:
        count, nbytes = self.shortage["temporaries"]
        others = [each for each in self.chiefs if not _is_unnamed(each)]
        if not count or (4 * nbytes < self.in_use and nbytes < sum(map(_share, others))) or self.is_growing:
            return None
        alive = f"{count} {'temporary' if count == 1 else 'temporaries'} of that one expression"
        return Cause(
            "temporaries",
            f"{alive} {'was' if count == 1 else 'were'} still alive, with {format_bytes(nbytes)}. No variable held them.",
            "Split the expression, and work in place with += or out=. Or make it one elementwise kernel.",
        )

    def _idle_card(self) -> Cause | None:
        """Any machine with two cards has an idle one, so there must be a sign that the program meant to use it."""
        threads, idle = self.shortage["threads"], self._idle_cards()
        was_meant = any(each["is_open"] for each in idle) or (len(threads) > 1 and not self.is_growing)
        if not idle or not was_meant:
            return None
        ran = [f"{_names(threads)} ran on {self.shortage['device']}"] * bool(threads)
        ran += [
            f"{_names(each['threads'])} on {each['id']}"
            for each in self.shortage["other_cards"]
            if each["threads"]
        ]
        evidence = (
            f"{idle[0]['id']} was idle, with {format_bytes(idle[0]['in_use'])} in use. {', and '.join(ran)}."
        )
        fix = "Give each thread a queue on a device of its own."
        if self.shortage["device"].startswith("cuda"):
            fix = "Each thread starts on card 0, whichever card another has chosen. Enter `with cupy.cuda.Device(n):` inside it."
        return Cause("idle card", evidence, fix, [each["line"] for each in self.chiefs])

    def _idle_cards(self) -> list[Card]:
        return [
            each
            for each in self.shortage["other_cards"]
            if each["in_use"] + self.request <= self.size and 4 * each["in_use"] < self.size
        ]

    def _held(self) -> Cause:
        if not self.chiefs:
            return Cause(
                "unknown",
                "The program held nothing that devmem saw, so the driver or another process refused it.",
                f"See what else uses the device, or {_IN_PIECES}.",
            )
        first, lines = self.chiefs[0], [each["line"] for each in self.chiefs]
        stacks = [each for each in self.record["stacks"] if each["line"] == first["line"]]
        library = next((each["library"] for each in stacks), "")
        evidence = _describe(first, self.chief_bytes, len(lines) - 1)
        fix = advice_for(first["holder"], library)
        if self.shortage["is_in_comprehension"] and _is_unnamed(first):
            evidence = f"{format_bytes(first['nbytes'])} from {describe(*first['line'])} was in the result of a comprehension, which was still being built."
            fix = "Use a generator or a loop, and reduce or download each item before you make the next."
        elif self.is_growing:
            evidence += " It kept growing."
        elif self.request > self.in_use and not fix:
            fix = f"The request is larger than all that was held. Check the shapes on that line, or {_IN_PIECES}."
        if not fix and self.shortage["limit"]:
            fix = f"Raise the limit, or free what {first['holder']['name'] if held_by(first['holder']) and first['holder'] else 'that line'} holds before this line."
        return Cause("held", evidence, fix or _KEEP_LESS, lines)

    def other_facts(self, cause: Cause) -> list[str]:
        rest = [each for each in self.shortage["held"] if cause.name != "held" or each not in self.chiefs]
        facts = [
            _describe(each, _share(each), 0)
            for each in rest[:_LINES_SHOWN]
            if 100 * each["nbytes"] >= self.size
        ]
        if cause.name != "cache":
            facts += [
                f"{each['owner']}'s pool cached {format_bytes(each['cached'])}."
                for each in self.shortage["caches"]
                if 100 * each["cached"] >= self.size
            ]
        return facts


def _share(held: Held) -> int:
    """What the line's chief holder has of its memory."""
    return held["holder"]["nbytes"] if held["holder"] and held["holder"]["name"] else held["nbytes"]


def _is_unnamed(held: Held) -> bool:
    return (
        held["holder"] is None or held["holder"]["accident"] == "compiled code" or not held["holder"]["name"]
    )


def _held_by_the_chief(held: Sequence[Held]) -> list[Held]:
    """The lines of the one holder that has the most, largest first."""

    def key(each: Held) -> object:
        return each["line"] if _is_unnamed(each) or not each["holder"] else each["holder"]["name"]

    totals: Counter[object] = Counter()
    for each in held:
        totals[key(each)] += _share(each)
    chief = max(totals, key=totals.__getitem__, default=None)
    return sorted([each for each in held if key(each) == chief], key=lambda each: -_share(each))


def _describe(held: Held, nbytes: int, more_lines: int) -> str:
    more = f" and {plural(more_lines, 'more line')}" * bool(more_lines)
    return f"{format_bytes(nbytes)} from {describe(*held['line'])}{more} was {held_by(held['holder']) or 'held'}."


def _names(threads: Sequence[str]) -> str:
    more = f" and {len(threads) - _THREADS_SHOWN} more" * (len(threads) > _THREADS_SHOWN)
    return f"{'Thread' if len(threads) == 1 else 'Threads'} {', '.join(threads[:_THREADS_SHOWN])}{more}"

"""The finding for a failed allocation. Its first lines are the request, the cause, and the fix for that."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from ..._core.units import format_bytes, plural
from ..._diagnostics.places import describe_stack
from ..._native.sites import describe
from ..report import Finding, absorb, finding
from . import waste
from .growth import KEEP_FEWER_TENSORS, advice_for, chief_of, has_a_name, held_by, tensors_held_by

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from ..record import Cache, Held, Line, Record, Shortage

_LINES_SHOWN, _THREADS_SHOWN, _MESSAGE_LENGTH = 3, 6, 70
_IN_PIECES = "work on it in pieces, as devmem.map_batches() does"
_KEEP_LESS = (
    "Keep less on the device: store results with .get(), drop arrays when done, or work in pieces with "
    "devmem.map_batches()."
)
_SPILL = "To keep all of those buffers, use devmem.Pool(spill=True), which moves idle ones to the host."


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
        causes = _Causes(shortage, record, growing)
        cause = causes.likeliest()
        lines = [_headline(shortage), cause.evidence, cause.fix, *causes.other_facts(cause)]
        new = finding("out_of_memory", lines, shortage["line"], shortage["nbytes"], shortage["device"])
        first, _ = found.setdefault((shortage["device"], cause.name), (new, cause))
        if first is not new:
            absorb(first, new, f"For the same reason, {_request(shortage)}.")
    return list(found.values())


def _request(shortage: Shortage) -> str:
    place = describe_stack(shortage["line"], (), shortage["library"])
    if not shortage["nbytes"]:
        message = textwrap.shorten(shortage["message"], _MESSAGE_LENGTH, placeholder="...")
        return f"{place} failed with {message!r}"
    times = f", {plural(shortage['count'], 'time')}" * (shortage["count"] > 1)
    return f"{place} asked for {format_bytes(shortage['nbytes'])}{times}"


def _headline(shortage: Shortage) -> str:
    total = format_bytes(shortage["total_bytes"])
    if shortage["limit"]:
        setting, size, in_use = shortage["limit"]
        state = f"{format_bytes(in_use)} of the {format_bytes(size)} limit is in use, as set by {setting}"
    elif shortage["free_bytes"] is not None:
        state = f"{format_bytes(shortage['free_bytes'])} of {total} was free"
    else:
        state = f"{format_bytes(shortage['in_use'])} of {total} was held"
    # A C library gets only a status code, and seldom says what it had asked for.
    if shortage["library"] and shortage["nbytes"] <= shortage["largest"] and not shortage["limit"]:
        state += f", and the device's largest buffer is {format_bytes(shortage['largest'])}"
    return f"out of memory on {shortage['device']}: {_request(shortage)}. {state}."


class _Causes:
    """The possible causes of one shortage. Each of their methods gives None unless its cause applies."""

    def __init__(self, shortage: Shortage, record: Record, growing: Collection[Line]) -> None:
        self._shortage, self._record = shortage, record
        self._request, self._in_use, self._limit = shortage["nbytes"], shortage["in_use"], shortage["limit"]
        self._cached = sum(each["cached"] for each in shortage["caches"])
        self._size = self._limit[1] if self._limit else shortage["total_bytes"]
        self._chiefs = _held_by_the_chief(shortage["held"])
        self._chief_bytes = sum(map(_share, self._chiefs))
        self._is_growing = any(each["line"] in growing for each in self._chiefs)

    def likeliest(self) -> Cause:
        return (
            self._too_large()
            or self._no_more_spilling()
            or self._someone_else()
            or self._cache()
            or self._backlog()
            or self._tensors()
            or self._accident()
            or self._temporaries()
            or self._idle_card()
            or self._held()
        )

    def _too_large(self) -> Cause | None:
        most = self._size if self._limit else min(self._shortage["largest"], self._size)
        if self._request <= most:
            return None
        if self._limit:
            evidence = f"The request alone is more than the {format_bytes(most)} limit."
            return Cause("request", evidence, f"Raise the limit, or check the shapes, or {_IN_PIECES}.")
        what = "the device's largest buffer, which is" if most < self._size else "the device's"
        fix = f"Check the shapes on that line, as broadcasting multiplies them. Or {_IN_PIECES}."
        return Cause("request", f"The request alone is more than {what} {format_bytes(most)}.", fix)

    def _no_more_spilling(self) -> Cause | None:
        lines = [each["line"] for each in self._chiefs]
        if self._shortage["spilling"] == "host is full":
            evidence = "The pool could spill no more, as the host's memory had run short."
            return Cause("host", evidence, "Keep fewer buffers, or give the job more host memory.", lines)
        if self._shortage["spilling"] == "held by handles" and lines:
            size, origin = format_bytes(self._chiefs[0]["nbytes"]), describe(*lines[0])
            evidence = f"{size} from {origin} could not be spilled while an array or handle of it lived."
            fix = "Keep only the buffers, and take .array or .data at each use."
            return Cause("handles", evidence, fix, lines)
        return None

    def _someone_else(self) -> Cause | None:
        free, untracked = self._shortage["free_bytes"], self._shortage["untracked"]
        ours = self._in_use + self._cached
        theirs = (untracked or 0) if free is None else self._size - free - ours
        if self._limit or theirs < max(ours, self._size / 4):
            return None
        if untracked is None:
            who = "another library or process"
            fix = "See in nvidia-smi which process has it. Stop that, or have the library free its memory."
        elif 2 * untracked > theirs:
            who = "another library in this process"
            fix = "Have that library free what it holds or caches, or run it in a process of its own."
        else:
            who, fix = "other processes", "nvidia-smi lists them. Stop one, or choose another card."
        evidence = (
            f"{format_bytes(theirs)} of the card belonged to something else: {who}. "
            f"The program's own arrays had only {format_bytes(self._in_use)}."
        )
        return Cause("someone else", evidence, fix, symptoms=["untracked_growth"])

    def _cache(self) -> Cause | None:
        if self._limit:
            is_to_blame = self._limit[2] + self._request <= self._size  # So it fits, but for the cache.
        else:
            free = self._shortage["free_bytes"]
            room = self._size - self._in_use if free is None else free + self._cached
            has_the_room = room >= self._request and 4 * self._cached >= self._in_use and not self._is_growing
            is_to_blame = has_the_room or self._cached > max(self._in_use, self._request)
        if not self._cached or not is_to_blame:
            return None
        cache = max(self._shortage["caches"], key=lambda each: each["cached"])
        reason, fix = self._why_it_stayed(cache)
        evidence = f"{format_bytes(cache['cached'])} was only in the cache of {cache['owner']}'s pool."
        return Cause("cache", f"{evidence} {reason}".rstrip(), fix, symptoms=["library_cache"])

    def _why_it_stayed(self, cache: Cache) -> tuple[str, str]:
        owner, empty, peak = cache["owner"], cache["how_to_empty"], self._record["peak"]["nbytes"]
        blocks = [each for each in self._shortage["kept_blocks"] if each["owner"] == owner]
        if blocks and 2 * sum(each["kept_bytes"] for each in blocks) >= cache["cached"]:
            line, own = blocks[0]["line"], format_bytes(blocks[0]["own_bytes"])
            reason = f"It could not go back, as {own} from {describe(*line)} lay inside its blocks."
            if owner == "devmem":
                return reason, "Allocate long-lived buffers first, or from a Pool of their own."
            return reason, waste.how_to_free_blocks(line, empty)
        for device in self._record["devices"]:
            if device["id"] == self._shortage["device"] and owner == device["hooked_library"]:
                if cache["cached"] > 2 * peak:
                    return waste.why_it_hoards(device, cache["cached"], peak)
                if cache["in_use"]:
                    return "A pool gives back only its own blocks, and only whole ones.", (
                        f"Call {empty} after dropping large arrays, before smaller ones are cut from their "
                        "blocks. Or run with --pool."
                    )
        return "", f"Call {empty} before this line. No library empties another pool's cache by itself."

    def _backlog(self) -> Cause | None:
        if self._limit or (nbytes := self._shortage["backlog"]) <= max(self._in_use, self._request):
            return None
        evidence = f"{format_bytes(nbytes)} had been released, but queued work still kept it."
        return Cause("backlog", evidence, waste.FINISH, symptoms=["backlog"])

    def _tensors(self) -> Cause | None:
        nbytes = sum(each["in_use"] for each in self._shortage["caches"] if each["owner"] == "PyTorch")
        if self._limit or 2 * nbytes <= self._in_use:
            return None
        holders = self._shortage["tensor_holders"]
        holder = chief_of(holders) or next(iter(holders), None)
        evidence = f"PyTorch's tensors had {format_bytes(nbytes)}."
        fix = "Drop those tensors when you are done with them, and then call torch.cuda.empty_cache()."
        if holder:
            evidence += f" A search found {tensors_held_by(holder)}."
            is_a_pile = holder["tensor_count"] > 1 and not holder["is_model"]
            fix = holder["advice"] or (KEEP_FEWER_TENSORS if is_a_pile else fix)
        return Cause("tensors", evidence, fix)

    def _accident(self) -> Cause | None:
        """One such as a saved traceback is a surer cause than those that only sizes suggest."""
        holder = self._chiefs[0]["holder"] if self._chiefs else None
        is_accident = holder and has_a_name(holder) and holder["accident"]
        return self._held() if is_accident and 2 * self._chief_bytes >= self._in_use else None

    def _temporaries(self) -> Cause | None:
        count, nbytes = self._shortage["temporaries"]
        named = sum(_share(each) for each in self._chiefs if has_a_name(each["holder"]))
        if not count or (4 * nbytes < self._in_use and nbytes < named) or self._is_growing:
            return None
        alive = (
            "1 temporary of that one expression was"
            if count == 1
            else f"{count} temporaries of that one expression were"
        )
        return Cause(
            "temporaries",
            f"{alive} still alive, with {format_bytes(nbytes)}, as it asked for one more.",
            "Split the expression, and work in place with += or out=. Or make it one elementwise kernel.",
        )

    def _idle_card(self) -> Cause | None:
        """A second card is often idle, so there must be a sign that the program meant to use it."""
        shortage = self._shortage
        device, cards = shortage["device"], shortage["other_cards"]
        threads = list(dict.fromkeys([*shortage["threads"], shortage["thread"]]))
        workers = set(threads) - {"MainThread"}
        is_shared = len(workers) > 1 and not workers.isdisjoint(shortage["threads"])
        idle = [each for each in cards if each["in_use"] <= min(self._size / 4, self._size - self._request)]
        was_meant = any(each["is_open"] for each in idle) or (is_shared and not self._is_growing)
        if not idle or not was_meant:
            return None
        ran = [f"{_names(threads)} ran on {device}"]
        ran += [f"{_names(each['threads'])} on {each['id']}" for each in cards if each["threads"]]
        evidence = f"{idle[0]['id']} was idle, with {format_bytes(idle[0]['in_use'])} in use."
        fix = "Give each thread a queue on a device of its own."
        if device.startswith("cuda"):
            fix = (
                "Each thread starts on card 0, whichever card another has chosen. "
                "Enter `with cupy.cuda.Device(n):` inside it."
            )
        return Cause(
            "idle card", f"{evidence} {', and '.join(ran)}.", fix, [each["line"] for each in self._chiefs]
        )

    def _held(self) -> Cause:
        if not self._chiefs:
            return Cause(
                "unknown",
                "The program held nothing that devmem saw, so the driver or another process refused it.",
                f"See what else uses the device, or {_IN_PIECES}.",
            )
        first, lines = self._chiefs[0], [each["line"] for each in self._chiefs]
        holder = first["holder"]
        if self._shortage["is_in_comprehension"] and not has_a_name(holder):
            evidence = (
                f"{format_bytes(first['nbytes'])} from {describe(*first['line'])} was in the result of a "
                "comprehension, which was still being built."
            )
            fix = "Use a generator or a loop, and reduce or download each item before you make the next."
            return Cause("held", evidence, fix, lines)
        library = next((each["library"] for each in self._record["stacks"] if each["line"] == lines[0]), "")
        evidence = (
            _describe(first, self._chief_bytes, len(lines) - 1) + " It kept growing." * self._is_growing
        )
        fix = advice_for(holder, library)
        if not fix and lines == [self._shortage["line"]] and first["count"] == 1 and has_a_name(holder):
            fix = "That line's last array stays alive until its new one exists. Delete it first, or reuse it."
        if not fix and self._limit:
            fix = "Raise the limit, or let go of that memory before this line."
        if not fix and self._request > self._in_use:
            fix = f"The request is larger than all that was held. Check its shapes, or {_IN_PIECES}."
        return Cause("held", evidence, fix or _KEEP_LESS, lines)

    def other_facts(self, cause: Cause) -> list[str]:
        """Where the rest was, if it was at least a hundredth."""
        rest = [each for each in self._shortage["held"] if cause.name != "held" or each not in self._chiefs]
        rest = [each for each in rest if cause.name != "temporaries" or has_a_name(each["holder"])]
        caches = self._shortage["caches"] if cause.name != "cache" else ()
        notable = self._size / 100
        return [
            *[_describe(each, _share(each), 0) for each in rest[:_LINES_SHOWN] if each["nbytes"] >= notable],
            *[
                f"{each['owner']}'s pool cached {format_bytes(each['cached'])}."
                for each in caches
                if each["cached"] >= notable
            ],
            *[_SPILL] * (cause.name == "held" and self._shortage["spilling"] == "would help"),
        ]


def _share(held: Held) -> int:
    """What the line's chief holder has of its memory."""
    return held["holder"]["nbytes"] if held["holder"] and held["holder"]["name"] else held["nbytes"]


def _held_by_the_chief(held: Sequence[Held]) -> list[Held]:
    """The lines of the one holder that has the most, largest first."""

    def key(each: Held) -> object:
        return each["holder"]["name"] if each["holder"] and has_a_name(each["holder"]) else each["line"]

    totals: Counter[object] = Counter()
    for each in held:
        totals[key(each)] += _share(each)
    chief = max(totals, key=totals.__getitem__, default=None)
    return sorted([each for each in held if key(each) == chief], key=lambda each: -_share(each))


def _describe(held: Held, nbytes: int, more_lines: int) -> str:
    origin = describe(*held["line"]) + f" and {plural(more_lines, 'more line')}" * bool(more_lines)
    return f"{format_bytes(nbytes)} from {origin} was {held_by(held['holder']) or 'held'}."


def _names(threads: Sequence[str]) -> str:
    more = f" and {len(threads) - _THREADS_SHOWN} more" * (len(threads) > _THREADS_SHOWN)
    return f"{'Thread' if len(threads) == 1 else 'Threads'} {', '.join(threads[:_THREADS_SHOWN])}{more}"

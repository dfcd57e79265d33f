"""What `devmem run` found, and its report as text."""

from __future__ import annotations

import linecache
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._core.ledger import ledger
from .._core.places import describe
from .._core.sizes import format_bytes, plural
from .growth import held_by_line
from .holders import allocations, find_holders
from .report import printable
from .snapshot import snapshot

if TYPE_CHECKING:
    from .growth import Line
    from .holders import Key
    from .recording import Point, Recording
    from .snapshot import Snapshot

_ROWS = 200
_ROWS_SEARCHED = 20
_ROWS_PRINTED = 8
_LOOP = 3  # Contexts from one line on one device.


@dataclass(frozen=True)
class Row:
    """One source line."""

    line: Line
    where: str
    source: str
    labels: list[str]
    held: int  # At the end.
    count: int
    most: int
    rate: float  # Bytes per allocation, if it was rising when it last allocated.
    keeps_growing: bool
    leaked: int  # Buffers that a finalizer reclaimed.
    holders: list[str]


@dataclass(frozen=True)
class Findings:
    command: str
    error: str | None  # What ended the program.
    final: Snapshot
    points: list[Point]
    peak: int
    rows: list[Row]
    unclosed: int
    contexts_made: int
    context_loops: dict[str, int]

    def problems(self) -> list[str]:
        """What `--fail-on-leak` fails for."""
        counts = {
            "{} kept growing": (sum(row.keeps_growing for row in self.rows), "line"),
            "{} leaked to a finalizer": (self.final.leaked_count, "buffer"),
            "{} left open": (self.unclosed, "buffer"),
        }
        return [text.format(plural(count, noun)) for text, (count, noun) in counts.items() if count]

    def headline(self) -> str:
        rose = sum(row.rate > 0 and not row.keeps_growing for row in self.rows)
        parts = [f"the program ended with {self.error}"] * (self.error is not None) + self.problems()
        parts += [f"{plural(rose, 'line')} rose and never fell, which may be set-up or a leak"] * (rose > 0)
        return ", ".join(parts) or "no leak found"

    def hints(self) -> list[str]:
        return [
            f"{where} made {count:,} contexts. Drivers leak when contexts are made in a loop: "
            "make one and reuse it, or run each step in devmem.isolated()."
            for where, count in self.context_loops.items()
        ]

    def __str__(self) -> str:
        lines = [
            f"devmem: {self.headline()}",
            f"At the end: {format_bytes(self.final._held())} held, "
            f"{format_bytes(self.final.cached_bytes)} cached. Peak: {format_bytes(self.peak)}. "
            f"{plural(self.contexts_made, 'context')} made.",
            *self.hints(),
        ]
        for row in self.rows[:_ROWS_PRINTED]:
            facts = [f"{format_bytes(row.held)} in {plural(row.count, 'buffer')}"] if row.count else []
            facts += [f"up to {format_bytes(row.most)}"] * (row.most > row.held)
            verb = "keeps growing" if row.keeps_growing else "rose"
            facts += [f"{verb} by {format_bytes(row.rate)} per allocation"] * (row.rate > 0)
            facts += [f"{plural(row.leaked, 'buffer')} never closed"] * (row.leaked > 0)
            lines += ["", f"{row.where}: {', '.join(facts)}{''.join(f'  {label!r}' for label in row.labels)}"]
            lines += [f"    {row.source}"] * bool(row.source) + [f"  {holder}" for holder in row.holders]
        if len(self.rows) > _ROWS_PRINTED:
            lines += ["", f"and {plural(len(self.rows) - _ROWS_PRINTED, 'more line')}; --html lists them"]
        return "\n".join(map(printable, lines))


def gather(
    command: str, recording: Recording, leaked: Counter[Line], ending: BaseException | None
) -> Findings:
    final, climbs, everything = snapshot(), recording.climbs(), allocations()
    held = held_by_line(final)
    most = (
        held | held_by_line(recording.fullest) | Counter({line: each.held for line, each in climbs.items()})
    )
    for point in recording.timeline.points:
        most |= Counter(point.lines)
    growing = {line for line, climb in climbs.items() if climb.keeps_growing}
    ranked = sorted(
        {*most, *leaked}, key=lambda line: (line not in growing, not leaked[line], -most[line], line)
    )
    members: dict[Line, list[object]] = {}
    for each in everything:
        members.setdefault(each.place.key, []).append(each)
    searched: dict[Key, list[object]] = {
        (*line, None): members[line] for line in ranked[:_ROWS_SEARCHED] if line in members
    }
    holders = {key[:3]: text for key, text in find_holders(searched).items()}
    for line, climb in climbs.items():
        if climb.holders:
            holders.setdefault(line, ["freed since, but while it grew:", *climb.holders])
    rows = [
        Row(
            line=line,
            where=describe(*line),
            source=linecache.getline(line[0], line[1]).strip().expandtabs(4)[:200],
            labels=[s.label for s in final.sites if s.label and (s.file, s.line, s.function) == line][:3],
            held=held[line],
            count=len(members.get(line, ())),
            most=most[line],
            rate=climbs[line].rate if line in growing or (line in climbs and held[line]) else 0.0,
            keeps_growing=line in growing,
            leaked=leaked[line],
            holders=holders.get(line, []),
        )
        for line in ranked[:_ROWS]
    ]
    made = [account.contexts_made for account in ledger.accounts.values()]
    return Findings(
        command=command,
        error=None if ending is None or isinstance(ending, SystemExit) else type(ending).__name__,
        final=final,
        points=recording.timeline.points,
        peak=max(point.peak for point in recording.timeline.points),
        rows=rows,
        unclosed=sum(getattr(each, "owner", None) is not None for each in everything),
        contexts_made=sum(counts.total() for counts in made),
        context_loops={where: count for counts in made for where, count in counts.items() if count >= _LOOP},
    )

"""Says who holds some allocations, and who holds the most of them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..._core.ordering import releases
from ..._core.units import plural
from ..._native.sites import printable
from .handles import AllocationSearch
from .paths import Accident, expression, holder_index, remarks
from .search import BUFFERS, without_collector

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from .search import Root

_SECONDS = 1.3  # For the search. Naming what it found takes a little more.
_PATHS_SHOWN = 4
_DLPACK = (
    "It shares that memory through DLPack, and so keeps it. Drop it when done, or keep a copy on the host."
)

K = TypeVar("K")


class Holders(NamedTuple):
    """Who holds some allocations."""

    lines: list[str]
    name: str  # The holder of the most bytes, such as "`results`, a local of main()". May be empty.
    nbytes: int  # What that one holds.
    accident: str  # The `Accident` by which it does, and the advice for that. Both may be empty.
    advice: str
    cycle: str  # A reference cycle that holds some of them. May be empty.
    unnamed: frozenset[int]  # The serials of those that are not known to have a holder in the user's code.


class _Chief(NamedTuple):
    name: str
    accident: str = ""
    advice: str = ""


def find_holders(
    groups: dict[K, list[Allocation]],
    *,
    every_path: bool = False,
    seconds: float = _SECONDS,
    crash: BaseException | None = None,
) -> dict[K, Holders]:
    """Who holds each group. The frames that `crash` ended count as running, and not as its traceback's."""
    everything = [each for members in groups.values() for each in members]
    if not everything:
        return {}
    with without_collector():
        search = AllocationSearch(everything, seconds)
        search.run(None if every_path else len(everything), crash)
        complete = not search.stopped_early
        cycles = search.cycles() if complete and len(search.found) < len(everything) else {}
        return {key: _Naming(search, cycles, every_path).of(members) for key, members in groups.items()}


class _Naming:
    def __init__(self, search: AllocationSearch, cycles: dict[Any, list[Any]], every_path: bool) -> None:
        self._search, self._cycles, self._every_path = search, cycles, every_path
        self._lines: list[str] = []
        self._shares: Counter[str] = Counter()  # Bytes, by the holder's name.
        self._chiefs: dict[str, _Chief] = {}
        self._named: set[Allocation] = set()

    def of(self, members: list[Allocation]) -> Holders:
        rest = self._held_by_graphs(self._held_by_variables(members))
        waiting = [each for each in rest if each in self._cycles]
        cycle = _cycle_text(self._cycles[waiting[0]]) if waiting else ""
        if waiting:
            self._lines += [
                f"{len(waiting):,} held only by a reference cycle: {cycle}",
                "  It is waiting for the garbage collector. Call gc.collect(), or break the cycle.",
            ]
            advice = "Break the cycle, or call gc.collect() in each step."
            self._add(_Chief(f"a reference cycle, {cycle}", Accident.CYCLE, advice), waiting)
            self._named.update(waiting)
        self._held_out_of_sight([each for each in rest if each not in self._cycles])
        name, nbytes = next(iter(self._shares.most_common(1)), ("", 0))
        chief = self._chiefs.get(name, _Chief(""))
        return Holders(
            [printable(line) for line in self._lines],
            printable(name),
            nbytes,
            str(chief.accident),
            printable(chief.advice),
            cycle,
            frozenset([each.serial for each in members if each not in self._named]),
        )

    def _add(self, chief: _Chief, members: list[Allocation]) -> None:
        self._chiefs.setdefault(chief.name, chief)
        self._shares[chief.name] += sum([each.nbytes for each in members])

    def _held_by_variables(self, members: list[Allocation]) -> list[Allocation]:
        """Returns the others."""
        search, every = self._search, self._every_path
        alike: dict[tuple[object, ...], tuple[list[Any], list[Allocation]]] = {}
        rest = []
        for each in members:
            paths = (
                self._paths(each) if each in search.found and not (alike and search.out_of_time(0.3)) else []
            )
            if not paths:
                rest.append(each)
            for path in paths:
                # Dicts are left out, as Python shows an instance's own dict only once that has been used.
                kinds = [id(type(step)) for step in path if type(step) is not dict]
                shape = (id(path[0]), *kinds, *map(id, path[-2:] if every else ()))
                alike.setdefault(shape, (path, []))[1].append(each)
        groups = sorted(alike.values(), key=lambda group: -sum([each.nbytes for each in group[1]]))
        for rank, (path, held) in enumerate(groups):
            roots = search.roots[id(path[0])]
            if roots[0].is_users:
                self._named.update(held)
            if rank < _PATHS_SHOWN:
                self._describe(path, held, roots[: _PATHS_SHOWN if every and len(path) == 1 else 1])
            else:
                self._add(_Chief(as_seen(roots[0])), held)
        if len(groups) > _PATHS_SHOWN:
            self._lines.append(f"and by {plural(len(groups) - _PATHS_SHOWN, 'other path')}")
        return rest

    def _describe(self, path: list[Any], held: list[Allocation], roots: list[Root]) -> None:
        more = f" and {len(held) - 1:,} more like it" if len(held) > 1 else ""
        found = [tuple(each) for each in remarks(roots[0].name, path, held[0].nbytes)]
        name = as_seen(roots[0])
        if self._search.is_borrowed(held[0]):
            found.append((Accident.DLPACK, _DLPACK))
            name = f"DLPack consumers in {name}"
        elif found and found[0][0] is Accident.TRACEBACK:
            name = f"the traceback of an error, in {name}"
        elif found and found[0][0] is Accident.SLICE:
            name = f"small slices in {name}"
        self._add(_Chief(name, *(found[0] if found else ())), held)
        for root in roots:
            where = root.where()
            self._lines.append(f"held by {expression(root.name, path)}{more}{where and f'  ({where})'}")
        self._lines += [f"  {advice}" for _, advice in found if f"  {advice}" not in self._lines]

    def _paths(self, allocation: Allocation) -> list[list[Any]]:
        search, holder = self._search, self._search.found[allocation]
        path = search.path(holder)
        if path and type(holder) not in BUFFERS:
            path = path[: holder_index(path) + 1]
        if not path or not self._every_path:
            return [path] if path else []
        others = [search.path(parent) for parent in search.referrers(path[-1], 2 * _PATHS_SHOWN)]
        return [path] * (len(path) == 1) + [[*other, path[-1]] for other in others if other] or [path]

    def _held_by_graphs(self, members: list[Allocation]) -> list[Allocation]:
        """No Python variable leads to what a graph keeps, so the search cannot find that holder."""
        by_holder: dict[str | None, list[Allocation]] = {}
        for each in members:
            by_holder.setdefault(releases.holder_of(each), []).append(each)
        rest = by_holder.pop(None, [])
        for holder, held in list(by_holder.items())[:_PATHS_SHOWN]:
            self._lines.append(f"held by {holder}{f' ({len(held):,} of them)' * (len(held) > 1)}")
            advice = "Drop the graph when you are done with it, or capture once and reuse it."
            self._add(_Chief(str(holder), Accident.GRAPH, advice), held)
            self._named.update(held)
        return rest

    def _held_out_of_sight(self, members: list[Allocation]) -> None:
        if self._search.stopped_early:
            visited = self._search.visited
            self._lines.append(
                f"The search stopped early, after {visited:,} objects, so there may be other holders."
            )
        elif members:
            self._lines.append(
                f"{len(members):,} held by no Python variable. Compiled code may hold it, "
                "such as a DLPack consumer, a C library, an FFT plan or a NumPy object array."
            )
            name = "no Python variable, but compiled code such as a DLPack consumer or a C library"
            advice = "Drop or release the objects that this memory was handed to."
            self._add(_Chief(name, Accident.COMPILED, advice), members)


def as_seen(root: Root) -> str:
    if root.function:
        return f"`{root.name}`, a local of {root.function}()"
    module, _, variable = root.name.rpartition(".")
    if not root.file or module == "sys":
        return f"`{root.name}`"
    return f"`{variable}`, a global" + ("" if module in ("__main__", "__mp_main__") else f" of {module}")


def _cycle_text(cycle: list[Any]) -> str:
    start = next((n for n, each in enumerate(cycle) if type(each) not in (dict, list, tuple)), 0)
    loop = [*cycle[start:], *cycle[: start + 1]]
    return expression(f"<a {type(loop[0]).__name__}>", loop)

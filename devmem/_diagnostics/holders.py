"""Says who holds memory."""

from __future__ import annotations

import gc
from collections import Counter
from typing import Any

from .._core.buffer import Buffer
from .._core.gate import gate
from .._core.ledger import ledger
from .._core.places import describe
from .._core.sizes import format_bytes, plural
from .heap_search import HeapSearch
from .path_names import expression, holder_index, remarks
from .snapshot import Site

_SECONDS = 1.3  # For the search. Naming what it found takes a little more.
_SITES_SHOWN = 5
_PATHS_SHOWN = 4

NO_VARIABLE = "held by no Python variable"

Key = tuple[str, int, str, str | None]


def why(target: Buffer[Any] | Site | None = None) -> str:
    """The reference paths that keep a `Buffer`, a `Site`'s memory, or the largest sites' memory alive.

    Each starts at a global, a local or a traceback, such as ``__main__.history[3].field``. The search
    stops within two seconds and says so if it had to. It frees nothing and keeps nothing alive.
    Raises `TypeError` for any other target.
    """
    if isinstance(target, Buffer):
        lease = target._lease
        if lease.block is None:
            return f"{target!r} holds no memory."
        return explain([lease], every_path=True)
    if isinstance(target, Site):
        chosen = [each for each in allocations() if key_of(each.tally) == key_of(target)]
        return explain(chosen) if chosen else f"{target._where()} holds no memory."
    if target is not None:
        raise TypeError(f"why() takes a Buffer, a Site from snapshot().sites or nothing, not {type(target)}.")
    return explain(allocations()) or "No device memory is held. For other libraries', call devmem.install()."


def allocations() -> list[Any]:
    """Every lease and sighting."""
    return gate.run(lambda: ledger.leases() + list(ledger.sightings))


def key_of(site: Any) -> Key:
    return site.file, site.line, site.function, site.label


def by_site(chosen: list[Any]) -> dict[Key, list[Any]]:
    """Allocations by site, largest first."""
    by_tally: dict[Any, list[Any]] = {}
    for each in chosen:
        by_tally.setdefault(each.tally, []).append(each)
    groups: dict[Key, list[Any]] = {}
    for tally, members in by_tally.items():
        groups.setdefault(key_of(tally), []).extend(members)
    return dict(sorted(groups.items(), key=lambda item: -sum([each.nbytes for each in item[1]])))


def explain(chosen: list[Any], *, every_path: bool = False) -> str:
    groups = by_site(chosen)
    shown = dict(list(groups.items())[:_SITES_SHOWN])
    lines = []
    for key, holders in find_holders(shown, every_path=every_path).items():
        size, label = format_bytes(sum(each.nbytes for each in shown[key])), key[3]
        head = f"{size} in {plural(len(shown[key]), 'buffer')}  {describe(*key[:3])}"
        lines += [head if label is None else f"{head}  {label!r}", *[f"  {line}" for line in holders]]
    if len(groups) > len(shown):
        lines.append(f"and {plural(len(groups) - len(shown), 'smaller site')}")
    return "\n".join(lines)


def find_holders(
    groups: dict[Key, list[Any]], *, every_path: bool = False, seconds: float = _SECONDS
) -> dict[Key, list[str]]:
    """For each site, lines of text on who holds its allocations."""
    everything = [each for members in groups.values() for each in members]
    if not everything:
        return {}
    # A collection would be slow with all that the search allocates, and would change the answer.
    collecting = gc.isenabled()
    gc.disable()
    try:
        tokens = {id(token): each for each in everything if (token := each.hold and each.hold()) is not None}
        search = HeapSearch(set(everything), tokens, seconds)
        search.run(None if every_path else len(everything))
        complete = not search.stopped_early
        cycles = search.cycles() if complete and len(search.found) < len(everything) else {}
        return {key: _describe(search, members, cycles, every_path) for key, members in groups.items()}
    finally:
        if collecting:
            gc.enable()


def _describe(search: HeapSearch, members: list[Any], cycles: dict[Any, list[Any]], every: bool) -> list[str]:
    examples: dict[tuple[object, ...], tuple[Any, list[Any]]] = {}
    sizes: Counter[tuple[object, ...]] = Counter()
    counts: Counter[tuple[object, ...]] = Counter()
    traced: set[Any] = set()
    for each in members:
        if each in search.found and not (traced and search.out_of_time(0.3)):
            for path in _paths(search, search.found[each], every):
                kinds = [
                    type(step) for step in path if type(step) is not dict
                ]  # An instance's may be hidden.
                shape: tuple[object, ...] = (id(path[0]), *kinds, *map(id, path[-2:] if every else ()))
                examples.setdefault(shape, (each, path))
                sizes[shape] += each.nbytes
                counts[shape] += 1
                traced.add(each)
    lines: list[str] = []
    for shape, _ in sizes.most_common(_PATHS_SHOWN):
        each, path = examples[shape]
        more = f" and {counts[shape] - 1:,} more like it" if counts[shape] > 1 else ""
        for root, where in search.names[id(path[0])][: _PATHS_SHOWN if every and len(path) == 1 else 1]:
            lines.append(f"held by {expression(root, path)}{more}{where and f'  ({where})'}")
            lines += [
                f"  {remark}" for remark in remarks(root, path, each.nbytes) if f"  {remark}" not in lines
            ]
    if len(sizes) > _PATHS_SHOWN:
        lines.append(f"and by {plural(len(sizes) - _PATHS_SHOWN, 'other path')}")
    return lines + _describe_rest(search, [each for each in members if each not in traced], cycles)


def _paths(search: HeapSearch, holder: Any, every: bool) -> list[list[Any]]:
    path = search.path(holder)
    if not path:
        return []
    if type(holder) is not Buffer:
        path = path[: holder_index(path) + 1]
    if not every:
        return [path]
    others = [search.path(parent) for parent in search.referrers(path[-1], 2 * _PATHS_SHOWN)]
    return [path] * (len(path) == 1) + [[*other, path[-1]] for other in others if other] or [path]


def _describe_rest(search: HeapSearch, rest: list[Any], cycles: dict[Any, list[Any]]) -> list[str]:
    lines = []
    if waiting := [each for each in rest if each in cycles]:
        cycle = cycles[waiting[0]]
        start = next((n for n, each in enumerate(cycle) if type(each) not in (dict, list, tuple)), 0)
        loop = [*cycle[start:], *cycle[: start + 1]]
        text = expression(f"<a {type(loop[0]).__name__}>", loop)
        lines += [
            f"{len(waiting):,} held only by a reference cycle: {text}",
            "  It is waiting for the garbage collector. Call gc.collect(), or break the cycle.",
        ]
    if search.stopped_early:
        lines.append(
            f"The search stopped early, after {search.visited:,} objects, so there may be other holders."
        )
    elif len(rest) > len(waiting):
        lines.append(
            f"{len(rest) - len(waiting):,} {NO_VARIABLE}. An extension module may hold it, "
            "such as a DLPack consumer, an FFT plan or a NumPy object array."
        )
    return lines

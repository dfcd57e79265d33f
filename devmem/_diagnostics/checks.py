"""Checks that a loop or a block gives its memory back."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from .._backends import pytorch
from .._core import loader
from .._core.errors import LeakError, LeakWarning
from .._core.ledger import ledger
from .._core.ordering import releases
from .._core.pools import leaks
from .._core.sizes import parse_size
from .._core.units import format_bytes, plural
from .._tracking.switch import keep_tracking
from .books import books
from .holders.tensors import tensor_addresses, tensor_holders
from .library_pools import library_pools
from .trends import Trends
from .untracked import Readings, explained
from .why import allocations, describe_tensors, explain

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .._core.sizes import Size
    from .._native.allocation import Allocation

T = TypeVar("T")

_LINES_SHOWN = 5


def watch(iterable: Iterable[T], *, max_growth: Size | None = None) -> Iterator[T]:
    """Yield the items, and look at device memory after each one.

    Emits one `LeakWarning` for each source line that keeps growing, and one if the libraries' pools or
    untracked memory do. Raises `LeakError` once memory has grown by more than `max_growth` (bytes, or a
    string such as ``"64MiB"``) since the first iteration ended. That covers all tracked memory, spilled
    buffers and PyTorch's tensors. It turns tracking on, which then stays on.
    """
    allowed = None if max_growth is None else parse_size(max_growth, "max_growth")
    items = iter(iterable)
    keep_tracking()
    return _watch(items, allowed)


def _watch(items: Iterator[T], allowed: int | None) -> Iterator[T]:
    trends, readings, first, count = Trends(), Readings(for_a_loop=True), None, 0
    warned: set[str] = set()
    for item in items:
        yield item
        del item  # Or a buffer that the loop has dropped would stay for one more iteration.
        now, count = books(), count + 1
        first = first or now
        readings.update(explained(now.devices))
        for growth in trends.add(now, readings):
            if growth.subject not in warned:
                warned.add(growth.subject)
                text = f"{growth.text('iteration')}. Call devmem.why() to see what holds it."
                warnings.warn(text, LeakWarning, stacklevel=2)
        grown = now._in_use() + now.spilled_bytes - first._in_use() - first.spilled_bytes
        if allowed is not None and grown > allowed:
            change = now - first
            on_the_books = change._held() + change.spilled_bytes
            raise LeakError(
                "\n".join([
                    f"device memory grew by {format_bytes(grown)} in {plural(count, 'iteration')}, "
                    f"past max_growth of {format_bytes(allowed)}.",
                    *[f"  +{site}" for site in change.sites[:_LINES_SHOWN] if site._held() > 0],
                    *describe_tensors(tensor_holders() if grown > 2 * on_the_books else []),
                    "Free these in each iteration, or call devmem.why() to see what holds them.",
                ])
            )  # fmt: skip


def _in_cupys_pools() -> int:
    return sum(each.in_use for each in library_pools() if each.library == "CuPy")


@contextmanager
def no_leaks() -> Iterator[None]:
    """A ``with`` block that raises `LeakError` if memory allocated inside, by any thread, is not given back.

    That is memory still held at the end, and buffers that only a finalizer reclaimed. It closes nothing,
    and an exception from the block passes through unchecked. It covers all tracked memory and PyTorch's
    tensors. It turns tracking on, which then stays on.
    """
    keep_tracking()
    releases.catch_up()  # What a C library made earlier must not count as made inside.
    older_tensors, in_cupys_pools = tensor_addresses(), _in_cupys_pools()
    start = ledger.serial
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()

    def note(allocation: Allocation) -> None:
        if allocation.serial > start:
            sizes[str(allocation.site)] += allocation.nbytes
            counts[str(allocation.site)] += 1

    def held() -> list[Allocation]:
        return [each for each in allocations() if each.serial > start]

    leaks.listeners.append(note)
    try:
        yield
        if held() or pytorch.pools() or _in_cupys_pools() > in_cupys_pools:
            gc.collect()
        if held():  # CuPy keeps the work areas of recent FFT plans on purpose.
            for name in loader.imported():
                loader.load(name).clear_plan_caches()
    finally:
        leaks.listeners.remove(note)
    remaining = held()
    tensors = tensor_holders(leave_out=older_tensors) if tensor_addresses() - older_tensors else []
    # A direct call of a pool's `malloc` passes no hook, but shows in that pool's own figure.
    unseen = 0 if remaining else max(_in_cupys_pools() - in_cupys_pools, 0)
    if remaining or counts or tensors or unseen:
        nbytes = sum([each.nbytes for each in remaining] + [each.nbytes for each in tensors])
        lines = [f"{format_bytes(nbytes + sizes.total() + unseen)} was not given back."]
        lines += [f"{format_bytes(unseen)} was taken straight from CuPy's pool, and has no line."] * bool(
            unseen
        )
        if remaining:
            lines += ["Still held:", explain(remaining)]
        if tensors:
            lines += ["PyTorch's tensors:", *describe_tensors(tensors)]
        if counts:
            lines.append("Never closed, and reclaimed by a finalizer:")
            lines += [
                f"{format_bytes(nbytes)} in {plural(counts[where], 'buffer')}  {where}"
                for where, nbytes in sizes.most_common(_LINES_SHOWN)
            ]
        raise LeakError(
            "\n".join([*lines, "Use a `with` block or devmem.scope(), and drop arrays when done."])
        )

"""Streams a data set through the device, some rows at a time."""

from __future__ import annotations

import sys
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeAlias, TypeVar, cast, overload

from ..._alloc import alloc
from ..._core.contexts.pool import registry
from ..._core.errors import ReleasedError
from ..._core.sizes import at_least
from ..._core.weak import live_values
from ..._native.allocation import AllocationList
from .readahead import ReadAhead
from .sources import open_all, rows_of_all

if TYPE_CHECKING:
    import os
    from collections.abc import Iterator

    from numpy.typing import NDArray

    from ..._core.buffers.buffer import Buffer, T
    from .sources import Rows

B = TypeVar("B")

# The collector may drop a pass in a thread that holds a lock which the read needs, such as h5py's.
_PATIENCE = 5.0

# What a closed batch's `ReleasedError` advises.
_NEXT_BATCH = "A batch closes when the next is asked for, or when its loop ends. Keep one with detach()."
_DROPPED = (
    "It was a batch, and it closed when its iterator was dropped, as after `break` or in next(iter(stream)). "
    "Use next(stream) to take one batch, or keep one with detach()."
)


class Sliceable(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, rows: slice, /) -> Any: ...


Source: TypeAlias = "Sliceable | str | os.PathLike[str]"


class Pass:
    """One run through the rows. The reading thread does not refer to it, so `break` drops it at once."""

    def __init__(self, sources: list[Rows], rows: int, queue: Any, as_tuple: bool) -> None:
        self._sources = sources
        self._rows = rows
        self._queue = queue
        self._as_tuple = as_tuple
        self._length = len(sources[0])
        self._position = 0
        self._files = ExitStack()
        self._reader: ReadAhead | None = None
        self._buffers: list[Buffer[Any]] = []
        self._scope = AllocationList()  # What `detach()` takes a batch out of.
        self.closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            self._close_batch(_NEXT_BATCH)
            if self.closed or self._position == self._length:
                raise StopIteration
            self._load()
        except BaseException:
            self.close()
            raise
        return tuple(self._buffers) if self._as_tuple else self._buffers[0]

    def _load(self) -> None:
        start, stop = self._position, min(self._position + self._rows, self._length)
        # The device goes first, so that a batch too large for it is refused before any of it is read.
        for source in self._sources:
            buffer = alloc((stop - start, *source.shape[1:]), source.dtype, queue=self._queue)
            self._buffers.append(buffer)
            buffer._allocation.move_to(self._scope)
        reader = self._reader or self._begin(stop)
        # Before the wait, so that a reader that is behind goes from one batch straight to the next.
        if stop < self._length:
            reader.request(stop, min(stop + self._rows, self._length))
        try:
            arrays = reader.take()
        except StopIteration as error:
            raise RuntimeError("a source raised StopIteration before its last row.") from error
        for buffer, array in zip(self._buffers, arrays, strict=True):
            buffer.set(array)
        self._position = stop

    def _begin(self, rows: int) -> ReadAhead:
        opened = open_all(self._sources, self._files)
        self._reader = ReadAhead(opened, rows, registry.routes.pool_for(self._queue).owner)
        self._reader.request(0, rows)
        return self._reader

    def _close_batch(self, advice: str) -> None:
        while self._buffers:
            if (allocation := self._buffers[-1]._allocation).scope is self._scope:
                allocation.advice = advice
                self._buffers[-1].close()
            self._buffers.pop()

    def close(self, timeout: float | None = None, advice: str = _NEXT_BATCH) -> None:
        self.closed = True
        with self._files:
            try:
                self._close_batch(advice)
            finally:
                reader, self._reader = self._reader, None
                if reader is not None:
                    reader.close(timeout)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if is_finalizing():
            self._files.close()
        else:
            self.close(_PATIENCE, _DROPPED)


class Batches(Generic[B]):
    """What `batches` returns. It owns the current batch, and holds nothing between loops."""

    def __init__(self, source: Any, rows: int, queue: Any) -> None:
        self._rows = at_least(1, rows, "rows")
        self._as_tuple = isinstance(source, tuple)
        self._sources = rows_of_all(source)
        if queue is not None:
            registry.routes.pool_for(queue)
        self._queue = queue
        self._passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
        self._stepped: Pass | None = None  # The pass that next() began, until a loop takes it over.
        self._closed = False

    def __len__(self) -> int:
        return -(-len(self._sources[0]) // self._rows)

    def __iter__(self) -> Iterator[B]:
        if self._closed:
            raise ReleasedError("these batches were closed. Call devmem.batches() again.")
        current, self._stepped = self._stepped, None
        if current is None or current.closed:
            current = Pass(self._sources, self._rows, self._queue, self._as_tuple)
            self._passes[id(current)] = current
        return current

    def __next__(self) -> B:
        if self._stepped is None:
            self._stepped = cast("Pass", iter(self))
        return cast("B", next(self._stepped))

    def close(self) -> None:
        """Stop reading, close the current batch unless it was detached, and end any running loop.

        A new loop then raises `ReleasedError`. Closing twice does nothing.
        """
        self._closed, self._stepped = True, None
        with ExitStack() as stack:
            for each in live_values(self._passes):
                stack.callback(each.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = ", ".join(each.name for each in self._sources)
        return f"<{'closed ' if self._closed else ''}batches: {len(self)} of {self._rows} rows from {names}>"


@overload
def batches(
    source: tuple[Source, ...], rows: int, *, queue: Any = ...
) -> Batches[tuple[Buffer[Any], ...]]: ...
@overload
def batches(source: NDArray[T], rows: int, *, queue: Any = ...) -> Batches[Buffer[T]]: ...
@overload
def batches(source: Source, rows: int, *, queue: Any = ...) -> Batches[Buffer[Any]]: ...
def batches(source: Source | tuple[Source, ...], rows: int, *, queue: Any = None) -> Batches[Any]:
    """Yield `source` as buffers of `rows` rows, the last perhaps fewer, reading one batch ahead.

    `source` is an array, a memory map, a ``.npy`` path, or anything with ``shape``, ``dtype`` and slicing,
    such as an h5py dataset, which stays yours to close. A tuple of sources yields tuples. The buffers
    come from the current pool, as with `alloc`. The result has ``len()``, ``close()`` and ``with``, and
    each loop over it starts from the first row.

    The loop owns each batch, and closes it when the next is asked for or the loop ends. `Buffer.detach`
    makes it yours. Raises `ValueError` for a file that is not a whole ``.npy`` of plain data and for
    sources of unequal length, and `TypeError` for what is no source. A failed read is raised when its
    batch is asked for.

    Batches arrive in C order and native byte order. A file is read with plain reads. A memory map's pages are
    dropped once copied, except in mode ``"c"``. Any other source is sliced from another thread. A loop takes
    over from `next()`, and to stop and resume one, hold ``iter(stream)``.
    """
    return Batches(source, rows, queue)

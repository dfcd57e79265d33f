"""Applies a function to a data set that does not fit the device, some rows at a time."""

from __future__ import annotations

import traceback
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import numpy as np

from ..._alloc import alloc
from ..._core import loader
from ..._core.contexts.pool import registry
from ..._core.errors import OutOfMemoryError
from ..._core.ledger import will_retry
from ..._core.pools.trimming import trim_pools
from ..._core.sizes import at_least
from ..._core.units import format_bytes, plural
from ..._ownership.scope import scope
from .outputs import FileOutput, output_of
from .progress import progress
from .readahead import ReadAhead
from .results import Result
from .sizing import first_size
from .sources import open_all, rows_of_all
from .windows import Windows
from .writebehind import WriteBehind

if TYPE_CHECKING:
    import os
    from collections.abc import Callable

    from numpy.typing import NDArray

    from ..._core.buffers.buffer import Buffer
    from ..._core.pools.policy import DevicePool
    from .iteration import Source
    from .outputs import Output
    from .sources import Rows
    from .windows import Window


class Assignable(Protocol):
    def __setitem__(self, rows: slice, values: Any, /) -> None: ...


Out = TypeVar("Out", bound=Assignable)


def _is_out_of_memory(error: Exception) -> bool:
    """On a device. A `MemoryError` of the host's is not helped by a retry with the same rows in memory."""
    backends = map(loader.load, loader.imported())
    return isinstance(error, OutOfMemoryError) or any(each.is_out_of_memory(error) for each in backends)


class Job:
    def __init__(self, function: Callable[[Any], object], output: Output, queue: Any, as_tuple: bool) -> None:
        self._function, self._output, self._queue, self._as_tuple = function, output, queue, as_tuple
        self._number = 0  # Of the present batch.
        self._first: tuple[tuple[int, ...], np.dtype[Any]] | None = None  # The first result's row and dtype.

    def run(self, sources: list[Rows], rows: int, overlap: int, pool: DevicePool) -> None:
        self._length = length = len(sources[0])
        with ExitStack() as stack:
            reader = ReadAhead(open_all(sources, stack), min(rows + overlap, length), pool.owner)
            stack.callback(reader.close, None)
            writer = WriteBehind(self._output)
            stack.callback(writer.close)
            count_done = stack.enter_context(progress(length))
            windows = Windows(reader, sources, rows, overlap)
            while windows.position < length:
                window = windows.peek(rows)
                direct = None if self._first is None else self._output.view(window.start, window.stop)
                if (result := self._try(window, direct)) is None:
                    rows = (window.stop - window.start) // 2
                    trim_pools([pool])  # Smaller buffers that were cut from its segments would waste them.
                    continue
                windows.advance(window)
                if result is not direct:
                    writer.write(window.start, result)
                count_done(len(result))
                self._number += 1
            writer.wait()

    def _try(self, window: Window, direct: NDArray[Any] | None) -> NDArray[Any] | None:
        """The wanted rows of the result, in `direct` if that is given. None if fewer rows should be tried."""
        can_halve = window.stop - window.start > 1
        token = will_retry.set(can_halve or will_retry.get())
        try:
            return self._compute(window, direct)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # The function's locals may be arrays.
            if can_halve:
                return None
            raise OutOfMemoryError(_explain_one_row(window, error)) from error
        finally:
            will_retry.reset(token)

    def _compute(self, window: Window, direct: NDArray[Any] | None) -> NDArray[Any]:
        name = f"batch {self._number} (rows {window.low} to {window.high})"
        with scope():
            batch = tuple([self._upload(*parts) for parts in window.parts])
            try:
                value = self._function(batch if self._as_tuple else batch[0])
            except Exception as error:
                error.add_note(f"while map_batches() worked on {name}")
                raise
            result = Result(value, name)
            self._check(result, window, name)
            if self._queue is not None:
                result.follow(registry.routes.pool_for(self._queue).source, self._queue)
            shape = (window.stop - window.start, *result.shape[1:])
            rows = np.empty(shape, result.dtype) if direct is None else direct
            result.download(window.start - window.low, rows)
            return rows
        raise RuntimeError(f"{name} has no result, as a context manager given to use() swallowed its error.")

    def _upload(self, kept: NDArray[Any], fresh: NDArray[Any]) -> Buffer[Any]:
        buffer = alloc((len(kept) + len(fresh), *fresh.shape[1:]), fresh.dtype, queue=self._queue)
        if len(kept):
            buffer.set(kept, start=0)
        buffer.set(fresh, start=len(kept))
        return buffer

    def _check(self, result: Result, window: Window, name: str) -> None:
        if result.shape[:1] != (window.high - window.low,):
            hint = " Keep the overlap, which is cut off afterwards." * (window[:2] != window[2:4])
            raise ValueError(
                f"for {name} the function returned the shape {result.shape}. It must return one row for each "
                f"of the batch's {window.high - window.low}.{hint}"
            )
        row, dtype = result.shape[1:], result.dtype
        if self._first is None:
            try:
                self._output.begin((self._length, *row), dtype)
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"for {name} the function returned {dtype} {result.shape}. {error}"
                ) from None
            self._first = row, dtype
        elif (row, dtype) != self._first:
            raise ValueError(
                f"for {name} the function returned {dtype} rows of shape {row}, after {self._first[1]} "
                f"rows of shape {self._first[0]}. All batches must give the same."
            )


def _explain_one_row(window: Window, error: Exception) -> str:
    size = format_bytes(sum(part.nbytes for parts in window.parts for part in parts))
    count = window.high - window.low
    what = (
        f"one row with its overlap, {plural(count, 'row')} of {size} in all,"
        if count > 1
        else f"one row of {size}"
    )
    return (
        f"map_batches() cannot go on at row {window.start}: {what} does not fit the device, with what the "
        f"function needs for it. Make the rows or the overlap smaller, or give it more memory.\n{error}"
    )


@overload
def map_batches(
    function: Callable[[Any], object],
    source: Source | tuple[Source, ...],
    out: str | os.PathLike[str] | None = ...,
    *,
    rows: int | None = ...,
    overlap: int = ...,
    queue: Any = ...,
) -> NDArray[Any]: ...
@overload
def map_batches(
    function: Callable[[Any], object],
    source: Source | tuple[Source, ...],
    out: Out,
    *,
    rows: int | None = ...,
    overlap: int = ...,
    queue: Any = ...,
) -> Out: ...
def map_batches(
    function: Callable[[Any], object],
    source: Source | tuple[Source, ...],
    out: Any = None,
    *,
    rows: int | None = None,
    overlap: int = 0,
    queue: Any = None,
) -> Any:
    """Call ``function(batch)`` on `source`, `rows` rows at a time, and write the results to the same rows.

    `source` is as for `batches`. Each batch has up to `overlap` more rows on each side, but none beyond the
    source's ends. `function` runs in a scope, and returns a buffer or a device array with a row for each of
    the batch's. The overlap is then cut off.

    `out` is returned. With None it is a new NumPy array. A ``.npy`` path appears only once it is complete,
    and gives a read-only memory map. Anything else takes slice assignment, from another thread. It may be the
    source itself.

    The batches are on `queue`, as with `alloc`, and each result is read behind the work there.

    Without `rows`, the size comes from `available_bytes`. When the device runs out of memory, the batch is
    halved and `function` is called again. Raises `OutOfMemoryError` if one row does not fit, and `ValueError`
    or `TypeError` for a result that does not suit its batch, the earlier results or `out`.

    The first size is a quarter of `available_bytes`, with the overlap. It is at most 32 MiB, or eight times
    the overlap if that is more, and an eighth of the host's spare memory. Batches do not grow again.

    A tuple of sources gives `function` a tuple. For a source with no rows it is not called, and a new result
    has the source's shape and dtype. Results are cast to the dtype of `out` as by `Buffer.set`. An array, map
    or path that overlaps the source other than row for row is a `ValueError`.
    """
    if not callable(function):
        raise TypeError(f"the first argument is the function to call, not a {type(function).__name__}.")
    rows, overlap = None if rows is None else at_least(1, rows, "rows"), at_least(0, overlap, "overlap")
    sources, pool = rows_of_all(source), registry.routes.pool_for(queue)
    output = output_of(out, sources)
    try:
        output.open()
        if len(sources[0]):
            job = Job(function, output, queue, isinstance(source, tuple))
            job.run(sources, first_size(sources, rows, overlap, pool), overlap, pool)
        elif out is None or isinstance(output, FileOutput):  # Only the source says what a result is like.
            output.begin(sources[0].shape, sources[0].dtype)
        return output.finish()
    finally:
        output.close()

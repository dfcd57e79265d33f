"""Reads the next batch into host memory while the consumer works on this one."""

from __future__ import annotations

import math
import threading
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.errors import OutOfMemoryError, ReleasedError
from ..._core.pools import pinned, trimming

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._core.contexts.context import Context
    from .sources import Rows

WORTH_A_THREAD = 512 << 10  # A smaller batch is copied sooner than it could be handed to a thread.


class Read:
    """One batch of each source. A failure waits until it is asked for, so no earlier batch is lost."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.arrays: list[NDArray[Any]] = []
        self.unread: list[tuple[Rows, NDArray[Any]]] = []
        self.error: BaseException | None = None
        self.done: threading.Event | None = None

    def run(self, kept: type[BaseException]) -> None:
        for source, rows in self.unread:
            try:
                source.read(self.start, rows)
            except kept as error:
                error.add_note(
                    f"while reading rows {self.start} to {self.start + len(rows)} of {source.name}"
                )
                self.error = error
                return


class ReadAhead:
    """Reads into two sets of host arrays in turn. Each `request` overwrites the set of two requests ago.

    The thread ends whenever it has nothing to read, so none is left idle for the interpreter to wait for.
    """

    def __init__(self, sources: list[Rows], rows: int, context: Context) -> None:
        self._sources = sources
        self._rows = rows
        # A pool of its own, so that the page-locked memory goes back when the loop ends.
        self._pool = context._new_pinned_pool(pooling=False)
        self._sizes = [rows * math.prod(source.shape[1:]) * source.dtype.itemsize for source in sources]
        self._small = sum(self._sizes) < WORTH_A_THREAD and all(source.local for source in sources)
        # Rows that lie ready in memory are worth copying only where a pinned source is faster.
        self._copies_views = not self._small and not context._device.is_cpu
        self._stages: list[dict[int, NDArray[Any]]] = [{}, {}]  # By source, as each is first needed.
        self._requested: deque[Read] = deque()
        self._backlog: deque[Read] = deque()
        self._lock = threading.Lock()
        self._working = self._stopped = False
        self._thread: threading.Thread | None = None

    def request(self, start: int, stop: int) -> None:
        self._stages.reverse()
        read = Read(start)
        for index, source in enumerate(self._sources):
            rows = None if self._copies_views else source.view(start, stop)
            if rows is None:
                rows = self._stage(index)[: stop - start]
                read.unread += [(source, rows)] if rows.nbytes else []
            read.arrays.append(rows)
        self._requested.append(read)
        if self._small:
            read.run(Exception)
        elif read.unread:
            self._hand_over(read)

    def _stage(self, index: int) -> NDArray[Any]:
        stage, source, memory = self._stages[0], self._sources[index], None
        if index not in stage:
            if self._sizes[index] and not self._small:
                # The pool may be full, or closed by release_all(). Ordinary memory is only slower.
                with suppress(OutOfMemoryError, ReleasedError):
                    memory = pinned.stage(self._pool, self._sizes[index])
            stage[index] = np.ndarray((self._rows, *source.shape[1:]), source.dtype, memory)
        return stage[index]

    def _hand_over(self, read: Read) -> None:
        read.done = threading.Event()
        with self._lock:
            self._backlog.append(read)
            was_working, self._working = self._working, True
        if was_working:
            return
        self._join(None)
        self._thread = threading.Thread(target=self._work, name="devmem-batches")
        try:
            self._thread.start()
        except RuntimeError:  # The interpreter is exiting, or has run out of threads.
            self._work(Exception)

    def _work(self, kept: type[BaseException] = BaseException) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._working = False
                    return
                read = self._backlog.popleft()
            if not self._stopped:
                read.run(kept)
            if read.error is not None:
                self._stopped = True
            assert read.done is not None
            read.done.set()

    def take(self) -> list[NDArray[Any]]:
        """The arrays of the oldest request, once they are filled."""
        read = self._requested.popleft()
        if read.done is not None:
            read.done.wait()
        if read.error is None:
            return read.arrays
        try:
            raise read.error
        finally:  # The traceback holds `read`, and a cycle would keep the staging memory.
            read.error = None

    def close(self, timeout: float | None) -> None:
        self._stopped = True
        self._join(timeout)
        self._requested.clear()
        self._backlog.clear()  # After Ctrl-C in `start`, Python keeps a thread that will never run.
        self._stages = []
        trimming.close(self._pool)

    def _join(self, timeout: float | None) -> None:
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)

"""Writes one result while the device works on the next batch."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from .readahead import WORTH_A_THREAD

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .outputs import Output


class WriteBehind:
    """At most one write runs, so the host holds two results: that one, and the one being downloaded."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._thread = ThreadPoolExecutor(1, "devmem-batches")  # It starts at the first call.
        self._running: Future[None] | None = None

    def write(self, start: int, rows: NDArray[Any]) -> None:
        """It raises the error of the write before, if there was one."""
        self.wait()
        if self._output.local and rows.nbytes < WORTH_A_THREAD:
            self._write(start, rows)
        else:
            self._running = self._thread.submit(self._write, start, rows)

    def _write(self, start: int, rows: NDArray[Any]) -> None:
        try:
            self._output.write(start, rows)
        except Exception as error:
            error.add_note(f"while writing rows {start} to {start + len(rows)} of {self._output.name}")
            raise

    def wait(self) -> None:
        if self._running is not None:
            self._running.result()
            self._running = None

    def close(self) -> None:
        self._thread.shutdown()

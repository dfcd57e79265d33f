"""Reads the next batch into host memory while the consumer works on this one."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .._core.backend import Device
    from .sources import Rows

_WORTH_A_THREAD = 512 << 10  # Fewer bytes are copied in the time that it takes to hand them over.


class Stage:
    """Host memory for one batch of each source, and the read that fills it.

    Each read has a thread of its own, so none is left idle for the interpreter to wait for at exit.
    """

    def __init__(self, sources: list[Rows], rows: int, device: Device) -> None:
        self._sources = sources
        self._arrays: list[NDArray[Any]] = []
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        sizes = [rows * math.prod(source.shape[1:]) * source.dtype.itemsize for source in sources]
        self._small = sum(sizes) < _WORTH_A_THREAD and all(source.local for source in sources)
        self._memory: list[NDArray[Any]] = []
        self._pinned = False
        for source, nbytes in zip(sources, sizes, strict=True):
            shape, pinned = (rows, *source.shape[1:]), _page_locked(device, nbytes)
            self._pinned |= pinned is not None
            self._memory.append(np.ndarray(shape, source.dtype, pinned))

    def start(self, start: int, stop: int) -> None:
        self._arrays = []
        unread = []
        for source, memory in zip(self._sources, self._memory, strict=True):
            rows = None if self._pinned and not self._small else source.view(start, stop)
            if rows is None:
                rows = memory[: stop - start]
                unread += [(source, rows)] if rows.nbytes else []
            self._arrays.append(rows)
        if unread and not self._small:
            thread = threading.Thread(target=self._read, args=(start, unread), name="devmem-batches")
            try:
                thread.start()
            except RuntimeError:  # The interpreter is exiting, or has run out of threads.
                pass
            else:
                self._thread = thread
                return
        self._read(start, unread, Exception)

    def _read(
        self, start: int, unread: list[tuple[Rows, NDArray[Any]]], kept: type[BaseException] = BaseException
    ) -> None:
        """A failure is kept until its batch is asked for, so that the batches before it are not lost."""
        try:
            for source, rows in unread:
                source.read(start, rows)
        except kept as error:
            error.add_note(f"while reading rows {start} to {start + len(rows)} of {source.name}")
            self._error = error

    def result(self) -> list[NDArray[Any]]:
        self.wait(None)
        if self._error is not None:
            raise self._error
        return self._arrays

    def wait(self, timeout: float | None) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(timeout)
        self._thread = None

    def close(self, timeout: float | None) -> None:
        self.wait(timeout)
        self._error, self._arrays, self._memory = None, [], []


def _page_locked(device: Device, nbytes: int) -> NDArray[np.uint8] | None:
    try:
        return device.staging(nbytes) if nbytes else None
    except Exception:  # The system caps page-locked memory. The ordinary kind is only slower.
        return None

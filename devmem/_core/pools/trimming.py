"""Segments on their way back to the driver, which keeps them until the work queued on them ends."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from .. import log
from ..errors import CaptureError
from ..ordering.queues import all_done
from ..units import format_bytes

if TYPE_CHECKING:
    from ..._native.block_pool import Segment
    from ..backend import MemorySource
    from ..ordering.queues import Fence


class PendingFree:
    """`pool` is where the segment came from. It still counts against that pool's limit."""

    def __init__(self, pool: object, source: MemorySource, segment: Segment, fences: list[Fence]) -> None:
        self.pool = pool
        self.size = segment.size
        self.fences = fences
        self._source = source
        self._memory: Any = segment.memory
        self._logged = False
        segment.memory = None

    def finish(self, patience: float) -> bool:
        """Hand the segment to the driver, and say whether it is gone within `patience` seconds.

        After a failure, or while a CUDA graph is being captured, the next call tries again.
        """
        memory, self._memory = self._memory, None
        if memory is not None:
            try:
                self._source.free(memory, self.fences)
            except Exception as error:
                self._memory = memory
                if not self._logged and not isinstance(error, CaptureError):
                    self._logged = True
                    size, device = format_bytes(self.size), self._source.info.id
                    log.warning("could not give %s back to %s: %s", size, device, error)
                return False
        return all_done(self.fences, patience)


class PendingFrees:
    """Those of one device, oldest first."""

    def __init__(self) -> None:
        self._items: list[PendingFree] = []

    def add(self, pending: PendingFree) -> None:
        self._items.append(pending)
        # Two older ones are looked at too, so that the list stays short when nothing else reads it.
        for each in dict.fromkeys([pending, *islice(self._items, 2)]):
            self._finish(each, 0.0)

    def outstanding(self, patience: float = 0.0) -> list[PendingFree]:
        """Those that the driver still holds, after waiting up to `patience` seconds for them."""
        for each in list(self._items):
            if not self._finish(each, patience):
                patience = 0.0
        return list(self._items)

    def _finish(self, pending: PendingFree, patience: float) -> bool:
        is_gone = pending.finish(patience)
        if is_gone:
            with suppress(ValueError):  # Another thread was first.
                self._items.remove(pending)
        return is_gone

"""For a library with a current queue, as CuPy has: which queues were current while memory was lent.

Memory is *lent* while the program has an array or handle of it. devmem cannot see the kernels that use those.
But CuPy launches on the current stream, so every stream that is current in that time counts as a user.

A switch of streams does not visit all the lent memory. It only stamps the stream with a number. When an
allocation needs to know its queues, it asks for those with a higher number than it last saw.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, cast

from ..errors import CaptureError
from . import queue_uses
from .queues import Fence

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from ..._native.counters import ProcessTotals
    from .queues import Waitable

_FEW = 16
_EARLY_FENCES = 256


class CurrentQueues:
    """Those of one device."""

    def __init__(self, process: ProcessTotals) -> None:
        self._process = process
        self._stamps: dict[Waitable, int] = {}
        # Lent buffers whose `first_work` may be unfinished: devmem's own work, and the last owner's.
        self._unsettled: dict[Allocation, None] = {}
        self._early_fences_left = 0
        self._stamps_limit = self._unsettled_limit = _FEW

    def since(self, stamp: int) -> list[Waitable]:
        return [queue for queue, latest in dict(self._stamps).items() if latest > stamp]

    def switch(self, leaving: Waitable, entering: Waitable) -> None:
        for queue in (leaving, entering):
            self._process.stamp_queue(self._stamps, queue)
        if self._unsettled:
            self._follow_first_work(leaving, entering)
        if len(self._stamps) > self._stamps_limit:
            self._forget_finished_queues()

    def hand_out(self, allocation: Allocation) -> None:
        """Make each queue that becomes current wait for the work that is now on a lent buffer's own."""
        # A fence that is made only at the switch also covers the kernels since, which would keep two
        # streams from overlapping. But a program with one stream should make no fence at all. So fences
        # are made early, here, only for a while after a switch that needed one.
        if self._early_fences_left > 0 and allocation.first_work is None:
            self._early_fences_left -= 1
            queues = queue_uses.queues_of(allocation)
            allocation.first_work = queues and Fence(queues.queue)
        self._unsettled[allocation] = None
        if len(self._unsettled) > self._unsettled_limit:
            self._forget_returned()

    def _follow_first_work(self, leaving: Waitable, entering: Waitable) -> None:
        late: dict[Waitable, Fence] = {}
        for allocation in list(self._unsettled):
            queues = queue_uses.queues_of(allocation)
            if queues is None or not allocation.is_lent:
                self._unsettled.pop(allocation, None)
            elif (own := queues.queue) is not entering:
                self._early_fences_left = _EARLY_FENCES
                with suppress(CaptureError):  # Within a graph, the program orders its streams by itself.
                    fence = cast("Fence | None", allocation.first_work) or late.get(own)
                    if fence is None:  # Whoever made `leaving` cannot have destroyed it yet.
                        fence = late[own] = Fence(own, own.record_after_use() if own is leaving else None)
                    allocation.first_work = fence
                    if fence.done():
                        self._unsettled.pop(allocation, None)
                    else:
                        entering.wait(fence.event())

    def _forget_returned(self) -> None:
        for allocation in list(self._unsettled):
            if not allocation.is_lent:
                self._unsettled.pop(allocation, None)
        self._unsettled_limit = 2 * len(self._unsettled) + _FEW

    def trim(self) -> None:
        """Let go of what no allocation will ask for."""
        self._early_fences_left = 0
        self._forget_returned()
        self._forget_finished_queues()

    def _forget_finished_queues(self) -> None:
        for queue in list(self._stamps):
            if not self._process.lent_count or queue.is_finished():
                self._stamps.pop(queue, None)
        self._stamps_limit = 2 * len(self._stamps) + _FEW

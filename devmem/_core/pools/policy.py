"""The part of a pool that knows queues: which free list a request uses, and when a list's work is done."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from ..._native.allocation import NativePool
from .. import sizes
from ..errors import CaptureError, ReleasedError
from ..ordering import queue_uses
from ..ordering.free_lists import QueueFreeList
from ..units import format_bytes
from . import leaks

if TYPE_CHECKING:
    from ..._native.allocation import Allocation
    from ..backend import MemorySource
    from ..ledger import Account
    from ..ordering.queues import Fence, Waitable

_PENDING_POLLED = 16
_MAX_KNOWN_QUEUES = 64


class QueuedPool(NativePool[QueueFreeList]):
    layout = staticmethod(sizes.layout)
    report_leak = staticmethod(leaks.report_leak)

    def __init__(self, source: MemorySource, account: Account) -> None:
        super().__init__(account, source.alignment, source.index, source.current_index, source.current_queue)
        self.source = source
        self.account = account
        self.wrap, self.capture_probe = source.wrap, source.capture_probe
        self.is_observed = source.is_observed
        self._free_lists: weakref.WeakValueDictionary[Waitable, QueueFreeList] = weakref.WeakValueDictionary()

    def check_open(self) -> None:
        if self.closed:
            raise ReleasedError(
                f"this pool on {self.account.id} is closed. Make a new Pool, "
                "or call devmem.context() for a new context after release_all()."
            )

    def is_limited(self) -> bool:
        """Whether its own limit or that of `devmem run` is below the device's size."""
        return min(self.limit, self.account.cap) < self.account.capacity

    def released_error(self, allocation: Allocation) -> ReleasedError:
        name = f"buffer {allocation.label!r}" if allocation.label else "buffer"
        end = f"closed at {allocation.closed_at}" if allocation.closed_at else "reclaimed by its finalizer"
        advice = "Read it with get() before it closes, or let it outlive its scope with keep() or detach()."
        return ReleasedError(
            f"the {format_bytes(allocation.nbytes)} {name} allocated at {allocation.site} was {end}. "
            f"{allocation.advice or advice}"
        )

    def find_free_list(self, handle: Any) -> QueueFreeList:
        self.check_open()
        source = self.source
        if handle is not None and not source.owns(handle):
            raise ValueError(
                f"{handle!r} belongs to another context than this one on {source.info.id}. "
                "Use devmem.alloc(..., queue=queue) or devmem.context(queue)."
            )
        queue = source.queue(handle)
        if queue not in self._free_lists:
            # A program that makes a queue for each request must not leave them all here.
            self._forget_abandoned_queues()
            self._poll(None)
        own = self.free_list_of(queue)
        # CUDA's per-thread stream is one object that stands for a different queue in each thread.
        if queue.in_order or source.current_queue is None:
            self.remember_queue(own, handle)
        return own

    def free_list_of(self, queue: Waitable) -> QueueFreeList:
        return self._free_lists.get(queue) or self._free_lists.setdefault(queue, QueueFreeList(queue))

    def refuse_in_capture(self, own: QueueFreeList) -> None:
        if self.source.capturing_queue() is not None or own.queue.is_capturing():
            raise CaptureError(
                "cannot allocate while a CUDA graph is being captured. Allocate before the capture begins."
            )

    def note_queue(self, allocation: Allocation, handle: Any) -> None:
        queue_uses.note(allocation, self.source.queue(handle))

    def note_queues_since(self, allocation: Allocation, stamp: int) -> None:
        if (history := self.source.current_queues) is not None:
            for queue in history.since(stamp):
                queue_uses.note(allocation, queue)

    def fences_for(self, allocation: Allocation, queues: QueueFreeList) -> list[Fence]:
        """For all the work that is queued on an allocation's block so far. `queues` is its free list."""
        segment = allocation.segment
        return queues.new_fences() + ([] if segment is None else self.source.work_on(segment.memory))

    def follow_seen_work(self, allocation: Allocation, queue: Waitable) -> None:
        """Put a queue behind the commands on an allocation's block, for code that devmem cannot see."""
        if (segment := allocation.segment) is not None:
            for fence in self.source.work_on(segment.memory):
                queue.wait(fence.event())

    def forget_finished_work(self, allocation: Allocation) -> None:
        """So that a long-lived buffer keeps no queue that the program has dropped."""
        if (segment := allocation.segment) is not None:
            self.source.work_on(segment.memory)  # Looking at the work forgets what is done.
        queue_uses.drop_finished_queues(allocation)

    def _forget_abandoned_queues(self) -> None:
        known = self.known_free_lists()
        for each in known:
            if len(known) >= _MAX_KNOWN_QUEUES or each.queue.is_unlikely_to_return():
                self.forget_queue(each)

    def _poll(self, own: QueueFreeList | None, most_pending: int = _PENDING_POLLED) -> list[QueueFreeList]:
        """Make ready the blocks of every list but `own` whose work is done. Returns the lists."""
        polled = [each for each in self.reusable_free_lists() if each is not own]
        polled += self.pending_free_lists(most_pending)
        for each in polled:
            self.flush(each)
            each.mark()
            self.advance(each, each.passed())
        return polled

"""Which queues an allocation is used on, and so which work its transfers and its reuse must wait for."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, cast

from ..errors import CaptureError

if TYPE_CHECKING:
    from collections.abc import Collection

    from ..._native.allocation import Allocation
    from .free_lists import QueueFreeList
    from .queues import Fence, Queue, Waitable

_FEW_QUEUES = 16


def queues_of(allocation: Allocation) -> QueueFreeList | None:
    """The list that names an allocation's queues. None once it is freed."""
    return cast("QueueFreeList | None", allocation.free_list)


def own_queue(allocation: Allocation) -> Queue:
    """The queue that an open buffer was allocated for. Raises `ReleasedError` if it has closed."""
    queues = queues_of(allocation)
    allocation.check_open()
    assert queues is not None
    return cast("Queue", queues.queue)


def note(allocation: Allocation, queue: Waitable) -> None:
    """Make reuse wait for `queue` as well."""
    # The swap does nothing if another thread has changed the list since it was read, hence the loop.
    while (now := queues_of(allocation)) and queue is not now.queue and queue not in now.others:
        others = now.others
        # Dropping finished queues polls each one. With many, that is done only when their number doubles.
        if len(others) <= _FEW_QUEUES or len(others).bit_count() == 1:
            others = tuple([each for each in others if not each.is_finished()])
        allocation.swap_free_list(now, now.with_others((*others, queue)))


def use(allocation: Allocation, queue: Waitable) -> None:
    """Put `queue` behind the work on the allocation's own, and make reuse wait for both."""
    now = queues_of(allocation)
    if now is not None and queue is not now.queue:
        note(allocation, queue)
        follow_another(queue, now.queue)


def follow_another(queue: Waitable, other: Waitable) -> None:
    """Put `queue` behind `other`, unless that is capturing a graph, whose work has not run."""
    if queue is not other:
        with suppress(CaptureError):
            queue.follow(other)


def follow_others(allocation: Allocation, queue: Waitable) -> None:
    """Put `queue` behind the work on all the allocation's queues but its own."""
    now = queues_of(allocation)
    if now is None or not now.others:
        return
    waited_for = [each for each in now.others if not each.is_finished()]
    # An abandoned queue gets no more work. Once the allocation's own queue waits for it, that is enough.
    kept = [each for each in waited_for if queue is not now.queue or not each.is_abandoned()]
    for other in waited_for:
        queue.follow(other)
    _keep_only(allocation, now, kept)


def seen_work(allocation: Allocation) -> list[Fence]:
    """The unfinished commands on an allocation's block, where devmem sees them."""
    segment = allocation.segment
    memory = None if segment is None else segment.memory  # Another thread may be giving the segment back.
    return [] if memory is None else allocation.pool.source.work_on(memory)


def follow_seen_work(allocation: Allocation, queue: Waitable) -> None:
    """Put `queue` behind those commands, for code that devmem cannot see."""
    for fence in seen_work(allocation):
        queue.wait(fence.event())


def forget_finished_work(allocation: Allocation) -> None:
    """So that a long-lived buffer keeps no queue that the program has dropped."""
    seen_work(allocation)  # Looking at the work forgets what is done.
    now = queues_of(allocation)
    if now is not None:
        _keep_only(allocation, now, [each for each in now.others if not each.is_finished()])


def _keep_only(allocation: Allocation, now: QueueFreeList, kept: Collection[Waitable]) -> None:
    if len(kept) < len(now.others):
        allocation.swap_free_list(now, now.with_others(tuple(kept)))

"""Moves bytes in and out of a buffer, behind all the work that may be queued on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Region
from ..ordering import queue_uses
from .async_copies import AsyncCopy, follow_transfers, follow_transfers_everywhere

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from ..._native.buffer import BufferBase
    from ..backend import Device, Region
    from ..ordering.queues import Event, Queue

_CHUNK = 64 << 20
_MAX_FILL = 1 << 30  # NVIDIA's OpenCL fills wrongly from 2**31 bytes, so copies do the rest.
_MAX_STEPS = 64  # The most copies into which an overlapping one is cut.


def ready(buffer: BufferBase, device: Device, queue: Queue | None = None) -> Region:
    """A buffer's bytes, with `queue` or else its own put behind all the work on them.

    The region's handle keeps the memory, even if another thread closes the buffer.
    """
    handle, allocation = buffer._handle().get(), buffer._allocation
    own = queue_uses.own_queue(allocation)
    allocation.note_switches()
    # Work that ran at once, on the buffer's own queue, would be missing from each replay of a graph.
    if queue is None and (queue := device.capturing_queue()) is not None:
        queue_uses.note(allocation, queue)
    queue = queue or own
    queue_uses.follow_others(allocation, queue)
    if not queue.is_observed:
        follow_transfers(allocation, queue)
    # Until the buffer is exposed, an out-of-order queue holds only work that is ordered already.
    if allocation.exposed or (queue is not own and not queue.is_observed):
        queue.follow(own)
    return Region(device.address_space, queue, handle, buffer._offset, buffer.nbytes, allocation)


def upload(target: Region, offset: int, host: NDArray[np.uint8]) -> None:
    if host.size:
        target.queue.upload(target.handle, target.offset + offset, host)


def download(source: Region, offset: int, host: NDArray[np.uint8]) -> None:
    if host.size:
        source.queue.download(host, source.handle, source.offset + offset)


def start_upload(
    target: Region, host: NDArray[np.uint8], stage: Callable[[int], NDArray[np.uint8]]
) -> AsyncCopy:
    """`stage(nbytes)` gives pinned memory, for a host array that the driver would make us wait for."""
    queue = target.queue
    queue.check_host_access()
    if host.size and not queue.copies_without_waiting(host):
        staged = stage(host.size)
        staged[:] = host
        host = staged
    running = AsyncCopy(queue, target.allocation, (target.handle, host))
    running.start(lambda: queue.start_upload(target.handle, target.offset, host) if host.size else None)
    return running


def start_download(
    source: Region, host: NDArray[np.uint8], stage: Callable[[int], NDArray[np.uint8]]
) -> AsyncCopy:
    """As `start_upload`. The queue itself copies staged bytes on to `host`, so any wait for it will do."""
    queue = source.queue
    queue.check_host_access()
    into = stage(host.size) if host.size and not queue.copies_without_waiting(host) else host
    ends = [source.handle, into]

    def enqueue() -> Event | None:
        event = queue.start_download(into, source.handle, source.offset) if host.size else None
        if into is host:
            return event
        ends.append(queue.start_host_copy(host, into))
        return None

    running = AsyncCopy(queue, source.allocation, ends)
    running.start(enqueue)
    return running


def fill(target: Region, pattern: bytes, max_pattern: int) -> None:
    """Repeat `pattern` over a region. Where the driver cannot, copies double it: no kernel is built."""
    _, queue, handle, offset, nbytes, _ = target
    if not nbytes:
        return
    _keep_for_graph(queue, target)
    while not len(pattern) % 2 and pattern[: len(pattern) // 2] == pattern[len(pattern) // 2 :]:
        pattern = pattern[: len(pattern) // 2]
    if len(set(pattern)) == 1:
        pattern = pattern[:1]
    if len(pattern) <= max_pattern and len(pattern).bit_count() == 1 and not offset % len(pattern):
        done = min(nbytes, _MAX_FILL)
        queue.fill(handle, offset, pattern, done)
    else:
        done = queue.seed(handle, offset, pattern, nbytes)
    while done < nbytes:
        count = min(done, nbytes - done)
        queue.copy(handle, offset + done, handle, offset, count)
        done += count


def copy(target: Region, source: Region, scratch: Callable[[int], Region | None]) -> None:
    """Copy on the target's queue if that can reach the source, and otherwise through the host.

    `scratch(nbytes)` gives device memory on that queue for an overlapping copy, or None if there is no room.
    """
    queue, nbytes = target.queue, target.nbytes
    if not nbytes:
        return
    if target.address_space != source.address_space:
        _copy_through_host(target, source, backwards=False)
        return
    _keep_for_graph(queue, target, source)
    is_ordered = queue.is_observed and source.allocation is not None and not source.allocation.exposed
    if source.allocation is not None and not is_ordered:
        queue_uses.note(source.allocation, queue)
    if source.queue is not queue and not is_ordered:
        queue.follow(source.queue)
    shift = _shift(target, source)
    if shift is None or abs(shift) >= nbytes:
        queue.copy(target.handle, target.offset, source.handle, source.offset, nbytes)
    elif shift:
        _copy_overlapping(target, source, shift, scratch)
    if not is_ordered:  # The next kernel on the source must not overtake the copy.
        queue_uses.follow_another(source.queue, queue)


def _keep_for_graph(queue: Queue, *regions: Region) -> None:
    """A capture records fills and copies on the device. It refuses the rest."""
    if queue.may_capture:
        queue.keep_for_graph([each.allocation for each in regions if each.allocation is not None])


def _shift(target: Region, source: Region) -> int | None:
    """How many bytes the target lies after the source. None if they cannot overlap."""
    if source.allocation is not None and source.allocation is not target.allocation:
        return None
    distance = target.queue.distance(target.handle, source.handle)
    return None if distance is None else distance + target.offset - source.offset


def _pieces(nbytes: int, step: int, backwards: bool) -> list[tuple[int, int]]:
    """The start and length of each piece. A move to higher addresses must begin at the end."""
    pieces = [(start, min(step, nbytes - start)) for start in range(0, nbytes, step)]
    return pieces[::-1] if backwards else pieces


def _copy_overlapping(
    target: Region, source: Region, shift: int, scratch: Callable[[int], Region | None]
) -> None:
    """Neither driver allows the two sides of one copy to overlap."""
    queue, nbytes = target.queue, target.nbytes
    if abs(shift) * _MAX_STEPS >= nbytes:
        for start, count in _pieces(nbytes, abs(shift), shift > 0):
            queue.copy(target.handle, target.offset + start, source.handle, source.offset + start, count)
    elif (spare := scratch(min(nbytes, _CHUNK))) is not None:
        for start, count in _pieces(nbytes, _CHUNK, shift > 0):
            queue.copy(spare.handle, 0, source.handle, source.offset + start, count)
            queue.copy(target.handle, target.offset + start, spare.handle, 0, count)
    else:
        _copy_through_host(target, source._replace(queue=queue), backwards=shift > 0)


def _copy_through_host(target: Region, source: Region, *, backwards: bool) -> None:
    chunk: NDArray[Any] = np.empty(min(target.nbytes, _CHUNK), np.uint8)
    for start, count in _pieces(target.nbytes, _CHUNK, backwards):
        download(source, start, chunk[:count])
        upload(target, start, chunk[:count])


# The rest orders a buffer's methods with CuPy's current stream, both ways. On OpenCL it does nothing.


def _current_unless(queue: Queue, device: Device) -> Queue | None:
    if device.current_queue is None or (
        queue.in_order and device.current_queue(device.index) is queue.handle
    ):
        return None
    return device.queue()


def before_work(region: Region, device: Device) -> None:
    if (current := _current_unless(region.queue, device)) is not None:
        queue_uses.follow_another(region.queue, current)


def after_work(region: Region, device: Device) -> None:
    """Put the current stream, and those that become current, behind work that the host did not wait for."""
    if device.current_queues is None or (allocation := region.allocation) is None:
        return
    if (current := _current_unless(region.queue, device)) is not None:
        queue_uses.follow_another(current, region.queue)
    allocation.first_work = None
    if allocation.is_lent:
        device.current_queues.hand_out(allocation)


def after_transfer(region: Region, device: Device, *, has_own_queue: bool) -> None:
    """A transfer on a queue of its own holds up no other, until the program has a way to reach the bytes."""
    assert region.allocation is not None
    if region.allocation.is_lent:
        follow_transfers_everywhere(region.allocation)
    if region.allocation.is_lent or not has_own_queue:
        after_work(region, device)
    else:
        region.allocation.first_work = None

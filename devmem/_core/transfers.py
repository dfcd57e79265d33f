"""Moves bytes in and out of a lease, behind all the work that may be queued on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .backend import Lane
    from .lease import Lease

_CHUNK = 64 << 20
_MAX_FILL = 1 << 30  # NVIDIA's OpenCL fills wrongly from 2**31 bytes, so copies do the rest.
_SEED = 16 << 10


def _ready(lease: Lease) -> tuple[Lane, Any]:
    """The lease's lane, put behind its other lanes, and a grip that keeps the memory for this call."""
    lane = lease.check()
    grip = lease.pin()
    for other in list(lease.others or ()):
        lane.follow(other)
    # Until a handle is given out, an out-of-order queue holds only our own work, which is ordered.
    if lease.exposed:
        lane.follow(lane)
    return lane, grip


def upload(lease: Lease, offset: int, host: NDArray[np.uint8]) -> None:
    lane, grip = _ready(lease)
    if host.size:
        lane.upload(grip.handle, offset, host)


def download(lease: Lease, offset: int, host: NDArray[np.uint8]) -> None:
    lane, grip = _ready(lease)
    if host.size:
        lane.download(host, grip.handle, offset)


def fill(lease: Lease, pattern: bytes) -> None:
    """Repeat `pattern` over the lease. Where the driver cannot, copies double it: no kernel is built."""
    lane, grip = _ready(lease)
    if not lease.nbytes:
        return
    while not len(pattern) % 2 and pattern[: len(pattern) // 2] == pattern[len(pattern) // 2 :]:
        pattern = pattern[: len(pattern) // 2]
    if len(set(pattern)) == 1:
        pattern = pattern[:1]
    if len(pattern) <= lease.heap.device.max_pattern and len(pattern).bit_count() == 1:
        done = min(lease.nbytes, _MAX_FILL)
        lane.fill(grip.handle, pattern, done)
    else:
        seed = pattern * max(min(lease.nbytes, _SEED) // len(pattern), 1)
        done = len(seed)
        lane.seed(grip.handle, np.frombuffer(seed, np.uint8))
    while done < lease.nbytes:
        count = min(done, lease.nbytes - done)
        lane.copy(grip.handle, done, grip.handle, count)
        done += count


def copy(target: Lease, source: Lease) -> None:
    lane, into = _ready(target)
    source_lane, out_of = _ready(source)
    if target is source or not target.nbytes:
        return
    if target.heap.device.reaches(source.heap.device):
        source.use(lane)
        lane.copy(into.handle, 0, out_of.handle, target.nbytes)
        if source_lane is not lane:  # A kernel queued on the source next must not overtake the copy.
            source_lane.follow(lane)
        return
    chunk = np.empty(min(target.nbytes, _CHUNK), np.uint8)
    for offset in range(0, target.nbytes, _CHUNK):
        part = chunk[: target.nbytes - offset]
        source_lane.download(part, out_of.handle, offset)
        lane.upload(into.handle, offset, part)

"""Moves a pool's idle buffers to host memory, and brings each back when it is used.

The native pool lists the buffers that nothing holds but their `Buffer`, in the order of their last use. An
array, a handle or a running transfer takes a buffer off that list. So the next one to spill is the first.

Either way, the bytes are copied first, and only then does one native step swap the block and the host's copy.
An error, Ctrl-C or another thread's use before that step leaves the data where it was.

The host waits for a buffer's work, and then copies on devmem's own queue. The buffer's queue would not do:
its owner may have destroyed it, or have it capture a graph, or hold it behind a user event.

Both directions hold the device's lock for growing. Otherwise a thread could run out of memory only because
another had the last idle buffer half way out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..._native.allocation import claim_oldest, end_lease, leave_device, reserve_block, return_to_device
from ..errors import CaptureError, OutOfMemoryError
from ..ledger import ledger
from ..ordering import queue_uses, releases
from . import thrashing, trimming

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..._native.allocation import Allocation, Keepalive
    from ..ledger import Account
    from ..ordering.queues import Fence
    from .policy import CachingPool, DevicePool


def spill(pool: CachingPool, nbytes: int, *, is_exchange: bool = False) -> int:
    """Spill until `nbytes` are free or nothing more can move, and return the bytes freed.

    Raises `HostShortError`. `is_exchange` says that the room is for a buffer that is coming back.
    """
    freed = 0
    passed_over: list[Keepalive | None] = []  # Holding one keeps it from being chosen again.
    try:
        with pool.policy.account.growing:
            while freed < nbytes and (claim := claim_oldest(pool)) is not None:
                allocation, uses = claim[0].allocation, claim[1]
                size = allocation.block_size
                host_copy = _download(allocation, uses, is_exchange)
                claim = None
                if host_copy is not None and _leave(allocation, uses, host_copy):
                    freed += size
                else:
                    passed_over.append(allocation.hold())
    finally:
        claim, passed_over = None, []  # An error's traceback keeps this frame.
    if not pool.caching:
        trimming.give_back(pool, pool.idle_segments())
    return freed


def _download(allocation: Allocation, uses: int, is_exchange: bool) -> NDArray[np.uint8] | None:
    """None if it cannot be copied now. The caller holds its keepalive."""
    pool: DevicePool = allocation.pool
    device = pool.source
    work = _work_on(allocation, is_seen=device.is_observed and not allocation.exposed)
    try:
        if not device.may_be_waiting_for_the_program():
            _finish(work)
        elif not device.finish_unless_stuck(work):
            return None
    except CaptureError:
        return None
    allocation.check_guards()
    host_copy = pool.policy.host_room.take(allocation.nbytes, is_exchange=is_exchange)
    if not end_lease(allocation, uses):
        return None
    device.download_idle(host_copy, allocation)
    if allocation.totals.device is not pool.totals:
        allocation.count_on(pool.totals)
    return host_copy


def _leave(allocation: Allocation, uses: int, host_copy: NDArray[np.uint8]) -> bool:
    pool: CachingPool = allocation.pool
    if allocation.guards is None or pool.policy.quarantine is None:
        return leave_device(allocation, uses, host_copy)
    return pool.policy.quarantine.unguard(allocation, lambda: leave_device(allocation, uses, host_copy))


def bring_back(allocation: Allocation) -> None:
    """It does nothing if another thread closes the buffer, or brings it back, first."""
    pool: DevicePool = allocation.pool
    device = pool.source
    if device.capturing_queue() is not None:
        raise CaptureError(
            f"cannot bring back the spilled buffer from {allocation.site} while a CUDA graph is being "
            "captured. Take its array or data before the capture begins, and keep that."
        )
    with pool.policy.account.growing:
        queues, host_copy = queue_uses.queues_of(allocation), allocation.host_copy
        if queues is None or host_copy is None:
            return
        keepalive = reserve_block(allocation, queues.with_others(()), OutOfMemoryError)
        try:
            returning = keepalive.allocation
            # The block's last owner may have work on it. A wait for a whole queue could hang on a user event.
            _finish(_work_on(returning, is_seen=device.may_be_waiting_for_the_program()))
            device.service_queue().upload(device.wrap(returning, keepalive), 0, host_copy)
            if return_to_device(allocation, returning, host_copy):
                thrashing.note_return(allocation)
        finally:
            del keepalive  # This frees the block unless it was handed over.


def _work_on(allocation: Allocation, *, is_seen: bool) -> list[Fence]:
    """With `is_seen`, only the commands that the observer knows of. Otherwise all the work on its queues."""
    queues = None if is_seen else queue_uses.queues_of(allocation)
    return queue_uses.seen_work(allocation) + ([] if queues is None else queues.new_fences())


def _finish(work: list[Fence]) -> None:
    for fence in work:
        fence.event().synchronize()


def spilling_pools(account: Account) -> list[CachingPool]:
    return [cast("CachingPool", pool) for pool in ledger.pools(account) if pool.spills]


def give_way(account: Account, nbytes: int) -> int:
    """The device is full: spill about `nbytes` from its pools, and give that to the driver.

    Returns the bytes spilled. Raises `HostShortError`.
    """
    if not account.may_spill or ledger.forked:
        return 0
    releases.catch_up()
    before = account.spilled
    for pool in spilling_pools(account):
        if (wanted := nbytes - (account.spilled - before)) > 0 and pool.movable_bytes:
            try:
                spill(pool, wanted)
            finally:
                trimming.give_back(pool, pool.idle_segments())
    return max(account.spilled - before, 0)

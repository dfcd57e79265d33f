"""Makes a pool, and the one object that decides for it. `PoolPolicy` in `_native/allocation.pyi` explains
each method that the pool calls.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from ..._native.allocation import NativePool
from .. import sizes
from ..errors import CaptureError, ReleasedError
from ..ledger import ledger
from ..ordering import free_lists, queue_uses
from ..ordering.free_lists import QueueFreeList
from ..settings import switch
from ..units import format_bytes
from . import leaks, spilling, trimming
from .host_room import HostRoom
from .refill import Refill

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._native.allocation import Allocation, GuardChecks
    from ..backend import Device, MemorySource
    from ..errors import OutOfMemoryError
    from ..ledger import Account
    from ..ordering.queues import Waitable
    from .strategy import Strategy

    class _Quarantine(GuardChecks, Protocol):
        def inspect_all(self) -> int: ...
        def empty(self) -> None: ...
        def unguard(self, allocation: Allocation, take_block: Callable[[], bool]) -> bool: ...


CachingPool: TypeAlias = "NativePool[QueueFreeList, MemorySource, Policy]"
DevicePool: TypeAlias = "NativePool[QueueFreeList, Device, Policy]"  # Its `owner` is its `Context`.
S = TypeVar("S", bound="MemorySource")

_MAX_KNOWN_QUEUES = 64


def new_pool(
    source: S,
    account: Account,
    strategy: Strategy,
    limit: int,
    *,
    pooling: bool = True,
    spills: bool = False,
    owner: object = None,
) -> NativePool[QueueFreeList, S, Policy]:
    """Without `pooling`, each allocation gets a segment of its own, which goes back when it is freed."""
    policy = Policy(account, strategy, switch("DEVMEM_POOL", True) and pooling and source.may_reuse)
    pool: NativePool[QueueFreeList, S, Policy] = NativePool(account, source, policy, owner, spills)
    pool.caching = policy.pooling
    set_limit(pool, limit)
    account.may_spill |= spills
    ledger.add_pool(pool)
    return pool


def set_limit(pool: CachingPool, limit: int) -> None:
    policy, capacity = pool.policy, pool.policy.account.capacity
    pool.limit, pool.has_limit = limit, limit < capacity
    policy.is_limited = min(limit, policy.account.run_limit) < capacity
    policy.strategy.configure(pool)


class Policy:
    """Its methods are given the pool. Keeping it would make a cycle, and so delay a dropped pool's end."""

    layout = staticmethod(sizes.layout)
    report_leak = staticmethod(leaks.report_leak)
    bring_back = staticmethod(spilling.bring_back)

    def __init__(self, account: Account, strategy: Strategy, pooling: bool) -> None:
        self.account = account
        self.strategy = strategy
        self.pooling = pooling
        self.is_limited = False  # By its own limit or that of `devmem run`, below the device's size.
        self.quarantine: _Quarantine | None = None
        self.host_room = HostRoom()
        self._free_lists: weakref.WeakValueDictionary[Waitable, QueueFreeList] = weakref.WeakValueDictionary()

    def find_free_list(self, pool: CachingPool, queue: Any) -> QueueFreeList:
        trimming.check_open(pool)
        source = pool.source
        if queue is not None and not source.owns(queue):
            raise ValueError(
                f"{queue!r} belongs to another context than this one on {source.info.id}. "
                "Use devmem.alloc(..., queue=queue) or devmem.context(queue)."
            )
        ours = source.queue(queue)
        if ours not in self._free_lists:
            # A program that makes a queue for each request must not leave them all here.
            _forget_abandoned_queues(pool)
            free_lists.poll(pool, None)
        own = self.free_list_of(ours)
        # CUDA's per-thread stream is one object that stands for a different queue in each thread.
        if ours.in_order or source.current_queue is None:
            pool.remember_queue(own, queue)
        return own

    def free_list_of(self, queue: Waitable) -> QueueFreeList:
        return self._free_lists.get(queue) or self._free_lists.setdefault(queue, QueueFreeList(queue))

    def refuse_in_capture(self, pool: CachingPool, own: QueueFreeList) -> None:
        if pool.source.capturing_queue() is not None or own.queue.is_capturing():
            raise CaptureError(
                "cannot allocate while a CUDA graph is being captured. Allocate before the capture begins."
            )

    def refill(self, pool: CachingPool, allocation: Allocation, error: type[OutOfMemoryError]) -> None:
        Refill(pool, allocation).run(error)

    def note_queue(self, allocation: Allocation, queue: Any) -> None:
        queue_uses.note(allocation, allocation.pool.source.queue(queue))

    def note_queues_since(self, allocation: Allocation, stamp: int) -> None:
        if (history := allocation.pool.source.current_queues) is not None:
            for queue in history.since(stamp):
                queue_uses.note(allocation, queue)

    def after_free(self, pool: CachingPool, own: QueueFreeList) -> None:
        if not own.reusable:
            own.mark()
        if not pool.caching:
            trimming.give_back(pool, pool.idle_segments())

    def released_error(self, allocation: Allocation) -> ReleasedError:
        name = f"buffer {allocation.label!r}" if allocation.label else "buffer"
        end = f"closed at {allocation.closed_at}" if allocation.closed_at else "reclaimed by its finalizer"
        advice = "Read it with get() before it closes, or let it outlive its scope with keep() or detach()."
        return ReleasedError(
            f"the {format_bytes(allocation.nbytes)} {name} allocated at {allocation.site} was {end}. "
            f"{allocation.advice or advice}"
        )


def _forget_abandoned_queues(pool: CachingPool) -> None:
    known = pool.known_free_lists()
    for each in known:
        if len(known) >= _MAX_KNOWN_QUEUES or each.queue.is_unlikely_to_return():
            pool.forget_queue(each)

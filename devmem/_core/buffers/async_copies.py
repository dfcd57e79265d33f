"""Copies that are still running after the call that queued them has returned."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import numpy as np

from ..._native.allocation import State
from ..ledger import ledger
from ..ordering import queue_uses, releases

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from ..._native.allocation import Allocation
    from ..ordering.queues import Event, Waitable

T_co = TypeVar("T_co", bound=np.generic, covariant=True)


class AsyncCopy(releases.Release):
    """Holds `ends` until a copy on `queue` is done.

    `allocation` is the buffer that it copies to or from. Later work on that is put behind it.
    """

    def __init__(self, queue: Waitable, allocation: Allocation | None, ends: object) -> None:
        self._queue: Waitable | None = queue  # None once it has landed.
        self._allocation = allocation
        self._ends = ends
        self._event: Event | None = None
        self._started = False

    def start(self, enqueue: Callable[[], Event | None]) -> None:
        """`enqueue` queues the copy. If it gives no event, one is recorded after it."""
        releases.catch_up_now_and_then()
        # It joins the list first. After an error or Ctrl-C, nobody knows whether the copy was queued.
        try:
            releases.add(self)
            if self._allocation is not None:
                self._allocation.last_transfer = self
            assert self._queue is not None
            self._event = enqueue() or self._queue.record_after_use()
        except BaseException:
            with suppress(Exception):  # If this fails too, the next poll tries again.
                self._end()
            raise
        finally:
            self._started = True

    def _end(self) -> Event | None:
        """The event that follows the copy. None once it has landed."""
        event, queue = self._event, self._queue
        if event is None and queue is not None:
            event = self._event = queue.record()
        return event

    def is_over(self) -> bool:
        try:
            if not self._started or ((event := self._end()) is not None and not event.done):
                return False
        except Exception:  # A driver error shows in `wait`.
            return False
        self._land()
        return True

    def wait(self) -> None:
        if (event := self._end()) is not None:
            event.synchronize()
        self._land()
        releases.remove(self)

    def _land(self) -> None:
        self._ends = self._allocation = self._queue = self._event = None

    def hurry(self) -> None:
        allocation = self._allocation
        if self._started and (
            allocation is None or allocation.state is not State.OPEN or _spills(allocation)
        ):
            self.wait()

    def hold_back(self, queue: Waitable) -> None:
        """Make later work on `queue` wait for this copy, and for nothing else on the copy's queue."""
        if (queue is self._queue and queue.in_order) or not self._started or releases.poll(self):
            return
        if queue.may_be_destroyed():
            self.wait()
        elif (event := self._end()) is not None:
            queue.wait(event)


def _spills(allocation: Allocation) -> bool:
    """Whether it could be spilled once its transfer ends, and waiting for that cannot hang."""
    return allocation.pool.spills and not allocation.pool.source.may_be_waiting_for_the_program()


def follow_transfers(allocation: Allocation, queue: Waitable) -> None:
    """Put `queue` behind an allocation's transfers. Each follows the one before, so the last is enough."""
    if (copy := allocation.last_transfer) is not None:
        cast("AsyncCopy", copy).hold_back(queue)


def follow_transfers_everywhere(allocation: Allocation) -> None:
    """Put all of an allocation's queues behind its transfers."""
    if (queues := queue_uses.queues_of(allocation)) is not None:
        for queue in (queues.queue, *queues.others):
            follow_transfers(allocation, queue)


class Transfer(Generic[T_co]):
    """A copy between host and device that may still be running. `set_async` and `get_async` make one.

    The copy holds both its ends until it is done, even if they are closed or this object is dropped.
    """

    _copy: AsyncCopy
    _host: NDArray[T_co]

    def __init__(self) -> None:
        raise TypeError("a Transfer is made by Buffer.set_async() or Buffer.get_async().")

    @classmethod
    def _over(cls, copy: AsyncCopy, host: NDArray[Any]) -> Self:
        transfer = cls.__new__(cls)
        transfer._copy, transfer._host = copy, host
        return transfer

    @property
    def done(self) -> bool:
        """Whether the copy has finished. Asking never waits for the device."""
        ledger.check_fork()
        return releases.poll(self._copy)

    def wait(self) -> NDArray[T_co]:
        """Wait for the copy, and return the host array."""
        ledger.check_fork()
        self._copy.wait()
        return self._host

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("a Transfer cannot be pickled or copied. Use the array that wait() returns.")

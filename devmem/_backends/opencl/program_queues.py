"""All the queues that a program has in one OpenCL context.

A program may hand a plain array's memory to a kernel on any queue, and tells nobody. So when devmem serves
such memory, it takes every queue of the context to have work on it:

- While the context has one queue, and that runs in order, a freed block can be used again at once.
- With several, a freed block waits for them all.
- A queue that comes later first waits for the work that earlier reuse has relied on.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

from ..._core import ordering
from ..._core.pool_policy import caching_pools
from ..._core.queues import Fence, Timeline, all_done
from ..._core.weak import live_values
from .queue import Marker, OpenCLQueue

if TYPE_CHECKING:
    import pyopencl as cl

_PATIENCE = 0.05  # Seconds.

lock = threading.RLock()  # No queue may join between the choice of a block's queues and its allocation.
_by_context: dict[int, ProgramQueues] = {}


class ProgramQueues(Timeline):
    """It stands in for a queue, as its own handle."""

    def __init__(self, context_address: int) -> None:
        super().__init__(self, in_order=False)
        self.context_address = context_address
        self.members: dict[int, OpenCLQueue] = {}
        self._relied_on: OpenCLQueue | None = None  # The only queue, if blocks were reused on it at once.
        self._awaited: list[Marker] = []
        self._markers: weakref.WeakValueDictionary[int, Marker] = weakref.WeakValueDictionary()

    def record(self) -> Marker:
        self._drop_finished()
        marker = Marker(*[event for queue in list(self.members.values()) for event in queue.record().events])
        self._markers[id(marker)] = marker
        return marker

    def wait(self, event: Any) -> None:
        with lock:
            self._awaited = [*[each for each in self._awaited if not each.done], event]
            for queue in list(self.members.values()):
                if not queue.is_abandoned():
                    queue.wait(event)

    def is_abandoned(self) -> bool:
        return False

    def handle_for(self, queue: cl.CommandQueue | None) -> Any:
        """What to allocate on, for an array of this queue."""
        if len(self.members) > 1:
            self._drop_finished()
        only = None if queue is None or len(self.members) != 1 else self.members.get(queue.int_ptr)
        if only is None or not only.in_order:
            return self
        self._relied_on = only
        return queue

    def add(self, handle: cl.CommandQueue) -> None:
        if handle.int_ptr in self.members:
            return
        queue, self._awaited = OpenCLQueue(handle), [each for each in self._awaited if not each.done]
        if self._relied_on is not None:
            self._awaited.append(self._relied_on.record())
            self._relied_on = None
            self._cover_live_arrays()
        self.members[handle.int_ptr] = queue
        for event in self._awaited:
            queue.wait(event)

    def _cover_live_arrays(self) -> None:
        for pool in caching_pools():
            if pool.source.native_key == self.context_address and not pool.account.on_host:
                for allocation in pool.allocations():
                    if allocation.is_a_librarys:
                        ordering.note(allocation, self)

    def drop_unused(self) -> None:
        """Let go of the queues that only our own old markers still refer to."""
        for marker in live_values(self._markers):
            marker.drop_finished()
        self._drop_finished()

    def _drop_finished(self) -> None:
        for address, queue in dict(self.members).items():
            if queue.is_finished():
                self.members.pop(address, None)
                self._relied_on = None if self._relied_on is queue else self._relied_on
        self._awaited = self._awaited if self.members else []  # An event keeps its context alive.


def of(context: cl.Context) -> ProgramQueues:
    address = context.int_ptr
    return _by_context.get(address) or _by_context.setdefault(address, ProgramQueues(address))


def add(queue: cl.CommandQueue) -> None:
    with lock:
        for queues in list(_by_context.values()):
            queues.drop_unused()
        of(queue.context).add(queue)


def wrapper_of(handle: cl.CommandQueue) -> OpenCLQueue:
    """The same wrapper as here, as a second one would keep the queue from ever counting as abandoned."""
    queues = _by_context.get(handle.context.int_ptr)
    known = None if queues is None else queues.members.get(handle.int_ptr)
    return known if known is not None and known.handle is handle else OpenCLQueue(handle)


def drop_abandoned(context: cl.Context) -> None:
    """Once a context's work is done: let go of the queues that the program has dropped, which pin it."""
    if (queues := _by_context.get(context.int_ptr)) is not None:
        all_done([Fence(each) for each in list(queues.members.values()) if not each.is_finished()], _PATIENCE)
        queues.drop_unused()


def forget_all() -> None:
    _by_context.clear()

"""One allocation's hold on a block, from the request to the moment its last holder goes.

Three facts decide a lease's state: whether it was closed, whether its buffer lives, and whether any native
handle lives. Each changes by one assignment or one death, and `settle` derives the books from them, so it
can run late, twice or in another thread.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from . import capi
from .errors import ReleasedError
from .gate import COMPILED, gate
from .leaks import report_leak
from .ledger import ledger
from .sizes import format_bytes

try:
    import cython
except ImportError:
    from . import capi as cython

if TYPE_CHECKING:
    from collections.abc import Callable
    from traceback import StackSummary

    from .backend import Lane
    from .blocks import Block
    from .heap import Heap
    from .ledger import Tally
    from .places import Place


@cython.freelist(16)
@cython.cclass
class Token:
    """What handles keep alive and a weak reference watches.

    The cycle collector clears weak references before it runs users' `__del__` methods, which may still
    use a handle or revive it. So a token must be of a type that the collector does not track, as this one
    is when compiled. Interpreted, an empty NumPy array serves.
    """


def new_token() -> object:
    return Token() if COMPILED else np.empty(0)


class Grip:
    """An open buffer's handle. Arrays that can be revoked reach the handle only through this."""

    __slots__ = ("handle", "lease", "token")

    def __init__(self, lease: Lease, token: object, handle: Any) -> None:
        self.lease = lease
        self.token = token
        self.handle = handle


@cython.no_gc  # A lease breaks its own cycles.
@cython.freelist(16)
@cython.cclass
class Lease:
    __slots__ = (
        "block", "closed_at", "exposed", "grip", "heap", "hold", "label", "lane", "nbytes", "others",
        "owner", "place", "retained", "scope", "serial", "stack", "tally",
    )  # fmt: skip

    def start(self, heap: Heap, lane: Lane, nbytes: int, place: Place, label: str | None) -> None:
        self.heap = heap
        self.lane: Lane | None = lane
        self.nbytes = nbytes
        self.place = place
        self.label = label
        if COMPILED:  # The rest starts out as zero or None.
            return
        self.others: dict[Lane, None] | None = None
        self.serial = 0
        self.retained = self.exposed = False
        self.block: Block | None = None
        self.tally: Tally | None = None
        self.closed_at: Place | None = None
        self.owner: Callable[[], object] | None = None  # While open: gives None once the buffer has died.
        self.hold: Callable[[], object] | None = None  # The token that every handle keeps alive.
        self.grip: Grip | None = None
        self.scope: dict[Lease, None] | None = None
        self.stack: StackSummary | None = None

    def occupy(self, block: Block, tally: Tally) -> None:
        self.block = block
        self.tally = tally
        self.serial = ledger.serial = ledger.serial + 1
        self.heap.occupy(block, self)
        tally.add(self.nbytes)

    def accept(self, block: Block | None) -> bool:
        """Occupy `block`, if one was found."""
        if block is not None:
            self.occupy(block, self.heap.account.tally(self.place, self.label))
        return block is not None

    def recount(self) -> None:
        assert self.tally is not None
        self.tally.add(self.nbytes)
        if self.retained:
            self.tally.retain(self.nbytes)

    def released(self) -> ReleasedError:
        name = f"buffer {self.label!r}" if self.label else "buffer"
        end = f"closed at {self.closed_at}" if self.closed_at else "reclaimed by its finalizer"
        return ReleasedError(
            f"the {format_bytes(self.nbytes)} {name} allocated at {self.place} was {end}. "
            "Read it with get() before it closes, or let it outlive its scope with keep() or detach()."
        )

    def check(self) -> Lane:
        """The lease's lane, if its buffer is open."""
        lane = self.lane
        if gate.forked:
            gate.check_fork()
        if self.closed_at is not None or self.owner is None or lane is None:
            raise self.released()
        return lane

    def watch(self) -> object:
        """A token that holds the memory for as long as it lives."""
        token = new_token()
        self.hold = capi.weak(token, self)
        return token

    def pin(self) -> Grip:
        """A private grip. While the caller has it, a close in another thread cannot free the block."""
        self.check()
        grip = self.grip or gate.run(self._make_grip)
        if grip is not None:
            pinned = Grip(self, grip.token, grip.handle)
            # close() writes `closed_at` and then looks for holders, so one of us sees the other.
            if self.closed_at is None:
                return pinned
            self._revoke()
            del pinned  # Or the error's traceback would keep the memory.
        raise self.released()

    def _make_grip(self) -> Grip | None:
        if self.grip is None and self.closed_at is None:
            token = self.hold and self.hold()
            if token is None:
                token = self.watch()
            if self.closed_at is None:
                self.grip = Grip(self, token, self.heap.device.wrap(self, token))
        return self.grip

    def note(self, lane: Lane) -> None:
        """Make reuse wait for `lane` as well."""
        if lane is not self.lane and self.block is not None:
            # Finalizers come here, so there is no lock. Made first, the dict is tested and set in one step.
            fresh: dict[Lane, None] = {}
            others = self.others = fresh if self.others is None else self.others
            others[lane] = None

    def use(self, lane: Lane) -> None:
        """Put `lane` behind the work queued on the lease's own, and make reuse wait for both."""
        own = self.lane
        if own is not None and lane is not own:
            self.note(lane)
            lane.follow(own)

    def _note_current(self) -> None:
        """The stream that is current when a holder goes is the likeliest to have work on the memory."""
        current = self.heap.current_queue
        if current is not None:
            try:
                queue = current(self.heap.index)
            except RuntimeError:  # The driver is broken, so this thread has queued nothing.
                return
            if queue is not self.heap.usual_queue or self.lane is not self.heap.usual_lane:
                self.note(self.heap.device.lane(queue))

    def close(self, place: Place) -> None:
        if self.block is None or self.retained or gate.forked:
            return
        if self.heap.current_queue is not None:
            self._note_current()
        if self.closed_at is None:
            self.closed_at = place
        if self.grip is not None:
            self._revoke()
            if self.block is None:  # That was the last holder, whose finalizer has done the rest.
                return
        returned = (
            (not gate.busy and self.return_quickly()) if COMPILED else gate.attempt(self.return_quickly)
        )
        if not returned:
            gate.submit(self, True)

    def _revoke(self) -> None:
        grip = self.grip
        if grip is not None:
            grip.token = grip.handle = self.grip = None  # The token first: arrays test it after reading.

    def __call__(self, dead: object) -> None:
        self.finalize()

    def finalize(self) -> None:
        """Called when the buffer or the last handle has died."""
        if gate.forked or self.block is None:
            return
        is_open = self.closed_at is None and self.owner is not None
        if is_open and self.owner is not None and self.owner() is not None:
            return
        if capi.is_finalizing():  # The memory goes with the process, and modules may be gone already.
            return
        self._note_current()
        is_no_leak = not is_open or (self.scope is not None and self.grip is None)
        if COMPILED and is_no_leak and not gate.busy and self.return_quickly():
            return
        gate.submit(self, False)

    def return_quickly(self) -> bool:
        """The whole of `settle` for the common case."""
        block = self.block
        if block is None or self.others is not None or (self.hold is not None and self.hold() is not None):
            return False
        if block.lease is not self or not self.heap.push_quick(block):
            return False
        self._finish()
        return True

    def settle(self) -> None:
        block, lane = self.block, self.lane
        if block is None or block.lease is not self or self.tally is None:  # Over, or it never began.
            self.block = self.owner = self.hold = self.lane = self.others = None
            self.move_to(None)
            return
        assert lane is not None
        leaked = False
        if self.closed_at is not None:
            self._revoke()
        elif self.owner is not None:
            if self.owner() is not None:
                return
            # Arrays share the grip, so they keep the handle: the memory is theirs from here on.
            self.grip = None
            leaked = self.scope is None
        if self.hold is not None and self.hold() is not None:
            if self.closed_at is not None and not self.retained:
                self.retained = True
                self.tally.retain(self.nbytes)
            self.owner = None
            self.move_to(None)
            return
        self.heap.give(block, lane, self.others)
        self._finish()
        if leaked:
            self.heap.account.leaked_count += 1
            gate.chores.append(partial(report_leak, self))

    def _finish(self) -> None:
        assert self.tally is not None
        self.tally.remove(self.nbytes, self.retained)
        self.block = self.owner = self.hold = self.lane = self.others = None
        if self.scope is not None:
            self.move_to(None)

    def move_to(self, scope: dict[Lease, None] | None) -> None:
        previous, self.scope = self.scope, scope
        if previous is not None:
            previous.pop(self, None)
        if scope is not None:
            scope[self] = None

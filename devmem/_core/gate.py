"""The one lock around the books, safe against finalizers, signal handlers and interrupts.

Code that arrives while the books are being written (a finalizer, in this thread or another) leaves its
work in a queue for the writer. An exception that cuts a write short leaves `busy` set, and the next
caller rebuilds the books before it reads them.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .errors import ForkError

if TYPE_CHECKING:
    from collections.abc import Callable

T = TypeVar("T")

# C code that holds the GIL and calls no Python cannot be interrupted, so the compiled modules make
# their shortest writes without the lock whenever `busy` is clear.
COMPILED = not __file__.endswith(".py")


class Entry(Protocol):
    def settle(self) -> None:
        """Bring the books up to date with this object. Must be safe to repeat."""


class Gate:
    def __init__(self) -> None:
        self.busy = False
        self.forked = False
        self.driver_loaded = False
        self.repair: Callable[[], None] | None = None
        # What may wait or run users' code, such as a driver's free or a warning, runs after the lock.
        self.chores: deque[Callable[[], None]] = deque()
        self._entries: deque[Entry] = deque()
        self._lock: Any = threading.RLock()
        self.entered: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def check_fork(self) -> None:
        if self.forked:
            raise ForkError(
                "this process was forked after its parent had loaded a GPU driver, and drivers do not "
                "survive a fork. Use devmem.Workers, or multiprocessing's 'spawn' start method."
            )

    def run(self, operation: Callable[..., T], *args: Any) -> T:
        """Call `operation` with the books whole and to itself.

        In a handler that interrupted this thread's own write, it is just called. Writers that can be
        reached from there check `entered()` first.
        """
        if self.entered() or self.forked:
            return operation(*args)
        with self._lock:
            self._open()
            result = operation(*args)
            self.busy = False
        if self._entries or self.chores:
            self._catch_up()
        return result

    def attempt(self, operation: Callable[..., bool], *args: Any) -> bool:
        """A short write that gives up if the books are not whole. Compiled code has no need of this."""
        with self._lock:
            if self.busy:
                return False
            self.busy = True
            done = operation(*args)
            self.busy = False
        if self._entries:
            self._catch_up()
        return done

    def submit(self, entry: Entry, wait: bool) -> None:
        """Settle `entry` now, or as soon as the current writer has done. Finalizers do not `wait`."""
        if self.forked:
            return
        self._entries.append(entry)
        if self.entered():
            return
        if wait:
            with self._lock:
                self._open()
                self.busy = False
        if self._entries or self.chores:
            self._catch_up()

    def _open(self) -> None:
        if self.busy and self.repair is not None:
            self.repair()
        self.busy = True
        while self._entries:
            # Removed afterwards, so that an interrupt repeats the entry and does not lose it.
            self._entries[0].settle()
            self._entries.popleft()

    def _catch_up(self) -> None:
        while self._entries:
            try:
                if not self._lock.acquire(False):
                    break
                self._open()
                self.busy = False
            finally:
                # An interrupt can hide whether acquire() succeeded, and any call made to find out
                # would be one more place to be interrupted with the lock held.
                try:  # noqa: SIM105
                    self._lock.release()
                except RuntimeError:
                    pass
        while self.chores:
            try:
                chore = self.chores.popleft()
            except IndexError:
                return
            chore()

    def after_fork(self) -> None:
        self._lock._at_fork_reinit()
        if self.driver_loaded:
            self.forked = self.busy = True


gate = Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gate.after_fork)

"""Finds the lines that were running as untracked memory rose.

No hook sees that memory, so a meter is sampled. Each rise is charged to the call stack that was running.
Each fall cancels a recent rise of the same size, or else the latest one. A stack's remaining charge is the
memory that it never gave back, which this module calls its *loss*.
"""

from __future__ import annotations

import heapq
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from ..._backends.meters import malloc_free_bytes
from ..._core.origins import is_waiting
from ..._native.sites import Origin
from .. import record
from .bytecode import is_in_loop

if TYPE_CHECKING:
    from ..._native.sites import CallSite

_NOISE = 256 << 10
_RECENT, _MAX_RISES, _MAX_STACKS = 8, 512, 1024
_FLOOR_STEP, _MAX_FLOORS = 1 << 20, 32
_BYTES_PER_OBJECT = 96
# A driver compiles a kernel at its first launch too, in threads of its own and some time after the build.
_PER_BUILD, _BUILD_SECONDS = 6 << 20, 2.0


class Running(NamedTuple):
    """What the program was doing at one sample."""

    calls: tuple[CallSite, ...] = ()  # In the user's code, innermost first.
    is_preparing: bool = False  # It was importing a module, or building a kernel.
    is_in_plumbing: bool = False  # It was in CuPy, PyOpenCL, devmem or the standard library.

    @classmethod
    def of(cls, threads: list[list[CallSite]]) -> Running:
        """From every thread's calls, the main thread's last. Those that wait for others are left out."""
        busy = [calls for calls in threads if calls and not is_waiting(calls[0])]
        everything = [call for calls in busy for call in calls]
        users = [call for call in everything if call.origin == Origin.USER]
        is_preparing = any(_is_preparing(call) for call in everything if call.origin != Origin.USER)
        return cls(tuple(users[:8]), is_preparing, bool(everything) and everything[0].origin < Origin.LIBRARY)


def _is_preparing(call: CallSite) -> bool:
    file, _, function = call.key
    if file.startswith("<frozen importlib"):
        return True
    return call.origin == Origin.PLUMBING and ("build" in function or "compile" in function)


class _LossTally:
    """The untracked memory that rose while one stack ran. Times are in seconds."""

    def __init__(self, running: Running, now: float, level: int) -> None:
        self.calls = running.calls
        self.first = self.last = self.seen = now
        self.nbytes = self.at_last_rise = self.in_plumbing = self.risen = 0
        self.repeats = self.samples = 0
        self.crest = 0  # The most that it had before a deep fall.
        self.first_level = self.last_level = level  # Of the whole process, less what malloc merely keeps.
        # Sizes, each with the time since which the loss has never been smaller. The largest is last.
        self._floors: deque[tuple[int, float]] = deque(maxlen=_MAX_FLOORS)

    def add(self, nbytes: int, now: float) -> None:
        since = now
        while self._floors and self._floors[-1][0] > self.nbytes:  # It has fallen below these.
            since = self._floors.pop()[1]
        self._note_floor(since)
        self.nbytes += nbytes
        self._note_floor(now)

    def _note_floor(self, since: float) -> None:
        if not self._floors or self.nbytes >= self._floors[-1][0] + _FLOOR_STEP:
            self._floors.append((self.nbytes, since))

    def as_data(self) -> record.Loss:
        return record.Loss(
            calls=[call.key for call in self.calls],
            is_in_loop=any(map(is_in_loop, self.calls)),
            nbytes=self.nbytes,
            at_last_rise=self.at_last_rise,
            crest=self.crest,
            is_in_plumbing=self.in_plumbing > self.risen / 2,
            samples=self.samples,
            repeats=self.repeats,
            first=self.first,
            last=self.last,
            last_seen=self.seen,
            first_level=self.first_level,
            last_level=self.last_level,
            floors=list(self._floors),
        )


class Losses:
    """Those of all stacks, by one meter."""

    def __init__(self, *, counts_host_memory: bool) -> None:
        self.last_rise = -1.0
        self._counts_host_memory = counts_host_memory
        self._losses: dict[tuple[object, ...], _LossTally] = {}
        self._rises: list[
            tuple[_LossTally | None, int]
        ] = []  # Oldest first. None is for those that are excused.
        self._level: int | None = None
        self._previous = Running()
        self._latest: _LossTally | None = None
        # Buffers may be tracked before the driver gives them memory. The level then dips, and comes back.
        self._dip = 0
        self._objects = sys.getallocatedblocks()
        self._allowance, self._allowed_until = 0, 0.0
        self._kept_by_malloc, self._next_malloc_look = 0, 0.0

    def note_build(self, now: float) -> None:
        self._allowance, self._allowed_until = _PER_BUILD, now + _BUILD_SECONDS

    def add(self, level: int, now: float, running: Running, *, was_held_up: bool) -> None:
        """Take one sample.

        A rise is split between this sample's stack and the previous one's. But if the sample `was_held_up`
        by the GIL, one long call has just ended, and that call gets all of it.
        """
        previous, self._previous = self._previous, running
        if running.is_preparing:
            self.note_build(now)
        if (loss := self._losses.get(_key(running))) is not None:
            loss.seen = now
        change = 0 if self._level is None else level - self._level
        if self._level is not None and abs(change) < _NOISE:
            self._latest = self._latest if self._latest is loss else None
            return
        self._level = level
        if change <= 0:
            self._fall(-change)
            return
        refill = min(change, self._dip)
        self._dip -= refill
        excused = (
            change - refill
            if running.is_preparing or previous.is_preparing
            else self._excuse(change - refill, now)
        )
        self._push(None, excused)
        if rest := change - refill - excused:
            self.last_rise = now
            level -= self._malloc_free_bytes(now)
            earlier = 0 if was_held_up or _key(previous) == _key(running) else rest // 2
            self._rise(previous, earlier, now, level)
            self._rise(running, rest - earlier, now, level)

    def _malloc_free_bytes(self, now: float) -> int:
        if self._counts_host_memory and now >= self._next_malloc_look:
            began = time.thread_time()
            self._kept_by_malloc = malloc_free_bytes()
            self._next_malloc_look = now + 50 * (time.thread_time() - began)  # It walks every free chunk.
        return self._kept_by_malloc

    def _excuse(self, nbytes: int, now: float) -> int:
        """How much of a rise is Python's own objects, or a kernel that was being compiled."""
        for_build = min(nbytes, self._allowance if now < self._allowed_until else 0)
        self._allowance -= for_build
        objects = sys.getallocatedblocks() if self._counts_host_memory else self._objects
        made, self._objects = max(objects - self._objects, 0), objects
        return min(for_build + made * _BYTES_PER_OBJECT, nbytes)

    def _rise(self, running: Running, nbytes: int, now: float, level: int) -> None:
        key = _key(running)
        if not nbytes or not key or (key not in self._losses and len(self._losses) >= _MAX_STACKS):
            self._push(None, nbytes)
            return
        loss = self._losses.get(key) or self._losses.setdefault(key, _LossTally(running, now, level - nbytes))
        if loss.nbytes < loss.at_last_rise / 2:
            loss.crest = max(loss.crest, loss.at_last_rise)
        loss.add(nbytes, now)
        loss.risen += nbytes
        loss.in_plumbing += nbytes * running.is_in_plumbing
        loss.samples += 1
        loss.repeats += loss is not self._latest
        loss.at_last_rise, loss.last, loss.seen, loss.last_level = loss.nbytes, now, now, level
        self._latest = loss
        self._push(loss, nbytes)

    def _push(self, loss: _LossTally | None, nbytes: int) -> None:
        rises = self._rises
        if nbytes:
            rises.append((loss, nbytes + (rises.pop()[1] if rises and rises[-1][0] is loss else 0)))
        if len(rises) > _MAX_RISES + len(self._losses):
            merged: dict[_LossTally | None, int] = {}
            for each, size in rises[:-_RECENT]:
                merged[each] = merged.get(each, 0) + size
            rises[:-_RECENT] = merged.items()

    def _fall(self, nbytes: int) -> None:
        rises, self._latest = self._rises, None
        for index in reversed(range(max(len(rises) - _RECENT, 0), len(rises))):
            if 0.8 * nbytes <= rises[index][1] <= 1.25 * nbytes:
                rises.append(rises.pop(index))
                break
        while nbytes and rises:
            loss, size = rises.pop()
            undone = min(size, nbytes)
            nbytes -= undone
            if loss is not None:
                loss.nbytes -= undone
            if size > undone:
                rises.append((loss, size - undone))
        self._dip += nbytes

    def largest(self) -> list[record.Loss]:
        losses = heapq.nlargest(_RECENT, list(self._losses.values()), key=lambda loss: loss.at_last_rise)
        return [each.as_data() for each in losses]


def _key(running: Running) -> tuple[object, ...]:
    return tuple([call.key for call in running.calls])

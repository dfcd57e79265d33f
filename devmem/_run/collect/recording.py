"""Records one process. It loads NumPy only once `track()` is called."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import TYPE_CHECKING

from ..._core.log import gaps
from ..record import Record, Untracked, empty_record
from ..timeline import Point, Timeline
from .errors import contained
from .sampler import Sampler

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._core.backend import Meter
    from .allocations import AllocationRecorder

_POINT_SECONDS, _STATE_SECONDS, _MAX_STATE_SECONDS = 0.05, 0.25, 2.0
_SHARE = 50  # Points and records each take at most one part in this many of the run.
# News, such as a new call stack, is saved at once, as the process may be about to die. These are the seconds
# that ordinary and urgent news may take in all, beyond that share.
_NEWS_SECONDS, _URGENT_SECONDS = 0.03, 0.15


class Recording:
    """`save` gets the record as that changes. `on_tick` is called after each sample, in another thread."""

    def __init__(
        self, save: Callable[[Record], object] | None = None, on_tick: Callable[[], object] = lambda: None
    ) -> None:
        self._save, self._on_tick = save, on_tick
        self._tracked: AllocationRecorder | None = None
        self._sampler = Sampler(self._accounted_bytes, self._tick)
        self._timeline = Timeline()
        self._whole_cards: set[Meter] = set()
        self._started = time.time()
        self._next_point = self._next_state = self._news_seconds = 0.0
        self._lock = threading.RLock()
        self._is_busy = self._is_over = False
        self._sampler.start()

    def track(self) -> None:
        """Also follow the allocations that devmem and its hooks see."""
        from .allocations import AllocationRecorder

        if self._tracked is None:
            self._tracked = AllocationRecorder(self._on_news)

    def _accounted_bytes(self) -> dict[Meter, int | None]:
        return {} if self._tracked is None else self._tracked.accounted_bytes()

    def _tick(self) -> bool:
        """Says whether there is something to sample often."""
        self._on_tick()
        has_tensors = self._tracked is not None and not self._is_over and self._tracked.sample_tensors()
        now = self._sampler.seconds()
        if now >= self._next_point:
            self._next_point = now + max(_POINT_SECONDS, _SHARE * self._update(save=False))
        if now >= self._next_state:
            wait = max(_STATE_SECONDS, _SHARE * self._update(save=True))
            self._next_state = now + min(wait, _MAX_STATE_SECONDS)
        return has_tensors

    def _on_news(self, is_urgent: bool) -> None:
        allowance = _URGENT_SECONDS if is_urgent else _NEWS_SECONDS
        if self._news_seconds <= allowance + self._sampler.seconds() / _SHARE:
            self._news_seconds += self._update(save=True)

    def _update(self, *, save: bool) -> float:
        """Add a point, and perhaps save the record. Returns the seconds of work that it took."""
        began = time.thread_time()
        with self._lock:
            if not self._is_busy and not self._is_over:  # A finalizer or a signal handler can come back here.
                try:
                    self._is_busy = True
                    self._add_point()
                    if save and self._save is not None:
                        self._save(self._record(is_final=False))
                finally:
                    self._is_busy = False
        return time.thread_time() - began

    @contained("measure memory")
    def _add_point(self) -> None:
        before, self._whole_cards = self._whole_cards, set(self._sampler.whole_card)
        if before - self._whole_cards:  # NVML now lists this process. Until then, it had nothing on the card.
            self._timeline.points = [{**each, "untracked": 0} for each in self._timeline.points]
        seconds, untracked = round(self._sampler.seconds(), 4), sum(self._sampler.untracked.values())
        point = Point(seconds=seconds, live=0, cached=0, untracked=untracked, pinned=0, peak=0, lines={})
        if self._tracked is not None:
            self._tracked.fill(point)
        self._timeline.add(point)

    def save_now(self) -> None:
        self._update(save=True)

    def read_guards(self) -> None:
        """Read them and save the record, as the process is about to end."""
        with self._lock:  # Of two threads, each would pass over the buffers that the other is reading.
            if self._tracked is not None and self._tracked.read_guards():
                self.save_now()

    def finish(self, error: BaseException | None, *, is_fatal: bool = True) -> Record:
        """Take the final look. `error` is what ended the program, or without `is_fatal` a notebook's cell."""
        self._sampler.stop_measuring()
        ended = self._sampler.seconds()
        self.read_guards()  # First, as the process may be ended during the search for holders.
        with self._lock:
            self._is_over = True
            self._add_point()
            if self._tracked is not None:
                self._tracked.look_for_holders(error, is_fatal=is_fatal)
            record = self._record(is_final=True)
        record["seconds"] = ended
        record["error"] = None if error is None else type(error).__name__
        return record

    @contained("take its final look")
    def revise(self, record: Record) -> None:
        """After the exit handlers: a buffer that one of them closed was not left open."""
        self.read_guards()
        if self._tracked is not None:
            self._tracked.describe_faults(record, is_final=True)

    def stop(self) -> None:
        self._sampler.stop()
        self._is_over = True
        if self._tracked is not None:
            self._tracked.stop()

    def abandon(self) -> None:
        """In a forked child: stop, but leave the hooks on what the parent allocated."""
        self._is_over = True
        if self._tracked is not None:
            self._tracked.events.stop()

    def _record(self, *, is_final: bool) -> Record:
        record = empty_record(os.getpid(), _process_name(), self._started)
        record["finished"], record["seconds"] = is_final, self._sampler.seconds()
        record["timeline"] = list(self._timeline.points)
        self._describe(record, is_final)
        record["gaps"] = list(gaps)
        return record

    @contained("read the state of the devices")
    def _describe(self, record: Record, is_final: bool) -> None:
        sampler, untracked = self._sampler, dict(self._sampler.untracked)
        # The program may have made its context since the last sample.
        whole_cards = {
            each for each in set(sampler.whole_card) if not is_final or each.process_bytes() is None
        }
        devices: dict[Meter, str] = {}
        if self._tracked is not None:
            own = {meter: nbytes for meter, nbytes in untracked.items() if meter not in sampler.whole_card}
            devices = self._tracked.describe(record, own, is_final=is_final)
            record["failures"] = [round(at - sampler.began, 4) for at in self._tracked.events.failure_times]
        record["untracked"] = [
            Untracked(
                device=devices.get(meter, meter.name),
                is_on_the_books=meter in devices,
                nbytes=nbytes,
                is_whole_card=meter in whole_cards,
                counts_host_memory=meter.counts_host_memory,
                losses=sampler.losses[meter].largest(),
            )
            for meter, nbytes in untracked.items()
        ]


def _process_name() -> str:
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing is not None and getattr(multiprocessing, "parent_process", lambda: None)() is not None:
        return str(multiprocessing.current_process().name)
    return os.path.basename(sys.argv[0]) if sys.argv else "python"

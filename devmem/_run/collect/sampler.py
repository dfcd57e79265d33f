"""A thread that reads the meters as a program runs. It needs no NumPy, and `threading` does not list it."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from ..._backends.meters import guess_meters
from ..._core.origins import origin_of
from ..._diagnostics.untracked import Reading, read
from ..._native.sites import SiteFinder
from .errors import contained
from .untracked import Losses, Running

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._core.backend import Meter

_PAUSE = 0.01  # The usual seconds between samples.
_IDLE_PAUSE = 0.05  # While there is no meter to read.
_SHORT_PAUSE = 0.001  # Just after a rise.
_ALERT_SECONDS = 0.3
_SHARE = 20  # It waits at least this many times as long as a sample takes.
_MAX_METER_PAUSE = 2.0


class Sampler:
    """`known_bytes()` gives the meters of the devices in use, each with the bytes that are accounted for.

    It gives None for a meter whose bytes cannot be told just now, and that meter misses this sample.
    `on_tick` is called after each sample, and says whether it has something of its own to measure.
    """

    def __init__(
        self, known_bytes: Callable[[], dict[Meter, int | None]], on_tick: Callable[[], bool]
    ) -> None:
        self.losses: dict[Meter, Losses] = {}
        self.untracked: dict[Meter, int] = {}
        self.whole_card: set[Meter] = set()  # The meters that cannot tell this process from others.
        self.began = time.monotonic()
        self._known_bytes = known_bytes
        self._on_tick = contained("take some of its samples")(on_tick)
        self._sites = SiteFinder(origin_of)
        self._guessed: list[Meter] = []
        self._latest: dict[Meter, Reading] = {}
        self._next_guess = self._last_sample = 0.0
        self._children = _children_page_faults()
        self._stopped, self._is_measuring = False, True

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())

    def stop_measuring(self) -> None:
        """Only `on_tick` goes on."""
        self._is_measuring = False

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        if sys.platform != "win32":  # A signal that came here would not wake the main thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pause = _PAUSE
        while not self._stopped:
            began, working = time.perf_counter(), time.thread_time()
            if self._is_measuring:
                self._sample(pause)
            # Windows counts a thread's time in ticks of 16 ms, so a quick sample can be charged a whole one.
            cost = min(time.thread_time() - working, time.perf_counter() - began)
            is_busy = self._on_tick() or self.untracked
            is_alert = any(self.seconds() < each.last_rise + _ALERT_SECONDS for each in self.losses.values())
            pause = (_SHORT_PAUSE if is_alert else _PAUSE) if is_busy else _IDLE_PAUSE
            pause = max(pause, min(_SHARE * cost, 0.25))
            self._last_sample = self.seconds()
            time.sleep(pause)

    @contained("take some of its samples")
    def _sample(self, pause: float) -> None:
        # The stacks come first. Reading a meter lets go of the GIL, and the program moves on.
        threads = self._sites.threads()
        del threads[_thread.get_ident()]
        now = self.seconds()
        was_held_up = now - self._last_sample > pause + 0.002
        known = self._known_bytes() or dict.fromkeys(self._guess(now), 0)
        if not known:
            return
        main = threads.pop(threading.main_thread().ident or 0, [])
        running = Running.of([*threads.values(), main])
        # A CPU driver runs the linker for each kernel that it compiles.
        children, self._children = self._children, _children_page_faults()
        untracked = {}
        for meter, accounted in known.items():
            if accounted is not None and (reading := self._read(meter, accounted)) is not None:
                if children != self._children:
                    self.losses[meter].note_build(now)
                self.losses[meter].add(reading.unexplained(meter), now, running, was_held_up=was_held_up)
                untracked[meter] = reading.untracked
            elif meter in self.untracked:
                untracked[meter] = self.untracked[meter]
        self.untracked = untracked

    def _read(self, meter: Meter, accounted: int) -> Reading | None:
        """None if the meter has no figure, or must rest."""
        last = self._latest.get(meter)
        if last is not None and meter.is_slow:
            # By the clock, as this thread only waits for a reading. It does so under a lock of the driver's.
            began = last.taken_at - last.seconds
            if time.monotonic() < began + min(_SHARE * last.usual_seconds, _MAX_METER_PAUSE):
                return None
        was_whole_card, is_new = meter in self.whole_card, meter not in self.losses
        reading = self._latest[meter] = read(meter, accounted, last, or_whole_card=was_whole_card or is_new)
        if reading.beyond_books is None:
            return None
        if reading.is_whole_card:
            self.whole_card.add(meter)
        else:
            self.whole_card.discard(meter)
        # NVML lists a process only once that has a context, so the first figures may be the whole card's.
        # The process's own is lower. Taken as a fall, that would cancel the rises that come after it.
        if is_new or reading.is_whole_card != was_whole_card:
            self.losses[meter] = Losses(counts_host_memory=meter.counts_host_memory)
        return reading

    def _guess(self, now: float) -> list[Meter]:
        if now >= self._next_guess:
            began, working = self.seconds(), time.thread_time()
            self._guessed = guess_meters()
            if self._guessed:
                self._next_guess = now + max(1.0, _SHARE * (self.seconds() - began))
            else:
                self._next_guess = now + 100 * (time.thread_time() - working)
        return self._guessed


def _children_page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt

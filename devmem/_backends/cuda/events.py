"""Ways to wait for a stream's work."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.ordering.queues import Waitable
from . import graphs
from .destructor import drop_handle_on_its_device
from .driver import BesideCaptures, devices_in_use, on_device, record_all_work

if TYPE_CHECKING:
    from collections.abc import Callable

# For each device: how many waits for all of its work have begun, and the number of the latest that has ended.
_waits_begun: Counter[int] = Counter()
_waits_ended: Counter[int] = Counter()


def synchronize_device(index: int) -> None:
    with on_device(index):
        if graphs.in_progress(index):
            raise graphs.refusal("wait for the whole device")
        number = _waits_begun[index] = _waits_begun[index] + 1
        with BesideCaptures():
            runtime.deviceSynchronize()
        _waits_ended[index] = max(_waits_ended[index], number)


class Event:
    """Make it while its device is current, and record work in `handle`. It completes after that work."""

    __del__ = drop_handle_on_its_device

    def __init__(self, index: int) -> None:
        self.handle = cupy.cuda.Event(disable_timing=True)
        self.index = index

    @property
    def done(self) -> bool:
        with on_device(self.index), BesideCaptures():
            return self.handle.done

    def synchronize(self) -> None:
        with on_device(self.index), BesideCaptures():
            self.handle.synchronize()


def after_stream(index: int, stream: int) -> Event:
    """The stream must exist, and must not be capturing."""
    with graphs.beginning, on_device(index):
        if graphs.is_capturing(stream):
            raise graphs.refusal("wait for a stream's work")
        event = Event(index)
        runtime.eventRecord(event.handle.ptr, stream)
    return event


def _after_all_streams(index: int) -> Event | None:
    """None with an old driver, and around a capture, which the call would ruin."""
    with graphs.beginning, on_device(index):
        event = None if graphs.in_progress(index) else Event(index)
        return event if event is not None and record_all_work(index, event.handle.ptr) else None


class Drain:
    """Stands in for an event that cannot be recorded now, as on a stream that its owner may have destroyed.

    A destroyed stream's work still runs, but any use of its handle is undefined. So this completes with the
    next wait for the whole device. `try_to_record()` gives a real event if that becomes possible.
    """

    def __init__(self, index: int, try_to_record: Callable[[], Event | None]) -> None:
        self.index = index
        self._try_to_record = try_to_record
        self._after = _waits_begun[index]
        self._event: Event | None = None

    @property
    def done(self) -> bool:
        if _waits_ended[self.index] > self._after:
            return True
        self._event = self._event or self._try_to_record()
        return self._event is not None and self._event.done

    def synchronize(self) -> None:
        if self.done:
            return
        if self._event is None:
            synchronize_device(self.index)
        else:
            self._event.synchronize()


class _AfterAllWork:
    def __init__(self) -> None:
        self._events = [
            _after_all_streams(index) or Drain(index, partial(_after_all_streams, index))
            for index in devices_in_use()
        ]

    @property
    def done(self) -> bool:
        return all(each.done for each in self._events)

    def synchronize(self) -> None:
        for each in self._events:
            each.synchronize()


class AllWork(Waitable):
    """The work of every stream on every device, whichever library made that stream."""

    def record(self) -> _AfterAllWork:
        return _AfterAllWork()

    def wait(self, event: Any) -> None:
        event.synchronize()

    def is_abandoned(self) -> bool:
        return False

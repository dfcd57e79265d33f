"""Ways to wait for a stream's work."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import cupy
from cupy.cuda import runtime

from . import graphs
from .destructor import drop_handle_on_its_device
from .driver import BesideCaptures, on_device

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
    """Completes after the work now queued on a stream, which must exist and must not be capturing."""

    __del__ = drop_handle_on_its_device

    def __init__(self, index: int, stream: int) -> None:
        with on_device(index):
            if graphs.is_capturing(stream):
                raise graphs.refusal("wait for a stream's work")
            self.handle = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(self.handle.ptr, stream)
        self._index = index

    @property
    def done(self) -> bool:
        with on_device(self._index), BesideCaptures():
            return self.handle.done

    def synchronize(self) -> None:
        with on_device(self._index), BesideCaptures():
            self.handle.synchronize()


class Drain:
    """Stands in for an event on a stream that its owner may have destroyed.

    A destroyed stream's work still runs, but any use of its handle is undefined. So this completes with the
    next wait for the whole device. `try_to_record()` gives a real event if the stream turns up again.
    """

    def __init__(self, index: int, try_to_record: Callable[[], Event | None]) -> None:
        self._index = index
        self._try_to_record = try_to_record
        self._after = _waits_begun[index]
        self._event: Event | None = None

    @property
    def done(self) -> bool:
        if _waits_ended[self._index] > self._after:
            return True
        self._event = self._event or self._try_to_record()
        return self._event is not None and self._event.done

    def synchronize(self) -> None:
        if self.done:
            return
        if self._event is None:
            synchronize_device(self._index)
        else:
            self._event.synchronize()

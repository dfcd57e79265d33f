"""Tells whether a CUDA graph is being captured, and keeps memory for the graphs that may use it.

A capturing stream records its work and does not run it. So nothing may wait for that stream, or for its whole
device, and the stream may not wait for an event from outside. One such call ruins the capture.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

import cupy
from cupy.cuda import runtime

from ..._core.errors import CaptureError
from ..._core.ledger import ledger
from ..._core.ordering import releases
from ..._core.weak import live_values
from .. import pytorch
from . import driver
from .callbacks import Callback

if TYPE_CHECKING:
    from ..._core.ordering.queues import Event, Waitable
    from ..._native.allocation import Allocation, Keepalive

LEGACY, PER_THREAD = 1, 2  # cudaStreamLegacy and cudaStreamPerThread.
_BLOCKED_BY_CAPTURE = 906  # cudaErrorStreamCaptureImplicit

_known: dict[int, weakref.WeakValueDictionary[int, Waitable]] = {}  # The streams on each device.
# Held while a capture begins, and by whoever has found a stream not capturing and now uses it. Another
# thread's capture could otherwise begin in between, and be ruined.
beginning = threading.RLock()


class SeenCapture(NamedTuple):
    earlier_work: dict[Waitable, Event]  # From just before it began, by stream.
    hold: GraphHold


captures: dict[Waitable, SeenCapture] = {}  # By stream, oldest first. Some may have ended.


def watch(index: int, stream: Waitable) -> None:
    _known.setdefault(index, weakref.WeakValueDictionary())[id(stream)] = stream


def add_capture(stream: Waitable, capture: SeenCapture) -> None:
    captures.pop(stream, None)
    captures[stream] = capture


def ongoing() -> list[SeenCapture]:
    """The captures that were seen to begin and have not ended. It forgets the rest."""
    with beginning:
        for stream in list(captures):
            if stream.is_abandoned() or not stream.is_capturing():
                captures.pop(stream, None)
        return list(captures.values())


def work_before_capture(stream: Waitable) -> Event | None:
    return next(filter(None, (each.earlier_work.get(stream) for each in reversed(captures.values()))), None)


def is_capturing(stream: int) -> bool:
    """The legacy stream counts while a blocking stream captures, as it is out of bounds until that ends."""
    try:
        return runtime.streamIsCapturing(stream)
    except runtime.CUDARuntimeError as error:
        if error.status != _BLOCKED_BY_CAPTURE:
            raise
    except RuntimeError:  # CuPy's answer for a capture that is ruined, and has not ended yet.
        pass
    return True


def capturing_stream(index: int) -> int | None:
    """The address of CuPy's or PyTorch's current stream on a device, if that is capturing."""
    stream = cupy.cuda.get_current_stream(index).ptr
    if stream > LEGACY and is_capturing(stream):
        return stream
    return pytorch.capturing_stream(index)


def in_progress(index: int) -> bool:
    """Whether a device's current stream is capturing, or any other there that devmem knows of."""
    known = live_values(_known[index]) if index in _known else []
    return capturing_stream(index) is not None or any(each.is_capturing() for each in known)


def refusal(action: str) -> CaptureError:
    return CaptureError(
        f"cannot {action} while a CUDA graph is being captured. Do it before the capture begins, or after it "
        "ends."
    )


class GraphHold(releases.Release):
    """A graph holds addresses, and keeps nothing alive. But it can own a *user object*, whose destructor the
    driver calls once the graph and its executable copies are destroyed, and their launches have run.
    """

    def __init__(self, graph: int) -> None:
        self._kept: dict[Allocation, Keepalive | None] = {}
        self._site = ledger.sites.user()
        self._on_destruction = Callback()
        driver.call_when_destroyed(graph, self._on_destruction)

    def keep(self, allocations: list[Allocation]) -> None:
        """It makes no call of the driver, so any thread may do this, also as the capture ends."""
        if allocations:
            releases.add(self)
            self._kept.update({each: each.hold() for each in allocations})

    def is_over(self) -> bool:
        if has_run := self._on_destruction.has_run:
            self._kept.clear()
        return has_run

    def holder_of(self, allocation: Allocation) -> str | None:
        return f"a CUDA graph that was captured at {self._site}" if allocation in self._kept else None


_by_capture: weakref.WeakValueDictionary[int, GraphHold] = weakref.WeakValueDictionary()


def hold_for(stream: int) -> GraphHold | None:
    """The hold of the graph that a stream is capturing, if it is.

    Only a thread that takes part in the capture may ask. For any other thread, the capture could end and
    its graph be destroyed during this call.
    """
    if (capture := driver.capture_on(stream)) is None:
        return None
    if (hold := _by_capture.get(capture.id)) is None:
        releases.catch_up_now_and_then()
        hold = _by_capture.setdefault(capture.id, GraphHold(capture.graph))
    return hold

"""Hears when the program changes its current stream, and when it begins to capture a graph.

It starts when devmem first opens a CUDA device, and lasts as long as the process.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import runtime

from ..._core.import_hooks import AfterImport
from ..._core.ledger import ledger
from ..._core.ordering.current_queues import CurrentQueues
from . import graphs
from .current_stream import making_current, restoring
from .driver import on_device
from .stream import stream_at, stream_for

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..._native.allocation import Allocation
    from .stream import Stream

current_queues: defaultdict[int, CurrentQueues] = defaultdict(lambda: CurrentQueues(ledger))  # By device.


@functools.cache
def start() -> None:
    kinds: list[Any] = [cupy.cuda.Stream, cupy.cuda.ExternalStream]
    for kind in kinds:
        kind.__enter__ = making_current(kind.__enter__, _on_switch)
        kind.use = functools.wraps(kind.use)(making_current(kind.use, _on_switch))
        kind.__exit__ = restoring(kind.__exit__, _on_switch)
        kind.begin_capture = _beginning(kind.begin_capture, lambda each: stream_for(each, _device_of(each)))
    if "torch" in sys.modules:
        _watch_pytorch()
    else:
        AfterImport(["torch"], lambda name: _watch_pytorch())


def _watch_pytorch() -> None:
    def capturing(graph: object) -> Stream:
        stream = torch.cuda.current_stream()
        return stream_at(stream.cuda_stream, stream.device_index)

    torch = sys.modules["torch"]
    with suppress(AttributeError):  # Another module has that name.
        torch.cuda.CUDAGraph.capture_begin = _beginning(torch.cuda.CUDAGraph.capture_begin, capturing)


def _device_of(*streams: Any) -> int:
    """A default stream, and some wrappers of others' streams, stand for the current device."""
    index: int = max([each.device_id for each in streams])
    return index if index >= 0 else runtime.getDevice()


def _on_switch(leaving: Any, entering: Any) -> None:
    if not ledger.forked:
        with suppress(RuntimeError):  # The driver's error shows at the program's next real call.
            index = _device_of(leaving, entering)
            current_queues[index].switch(stream_for(leaving, index), stream_for(entering, index))


def _beginning(real: Callable[..., None], stream_of: Callable[[Any], Stream]) -> Callable[..., None]:
    @functools.wraps(real)
    def begin_capture(self: object, *args: object, **options: object) -> None:
        stream = stream_of(self)
        with graphs.beginning, on_device(stream.index):
            earlier_work = stream.work_that_a_capture_hides()
            real(self, *args, **options)
            if (hold := graphs.hold_for(stream.pointer)) is not None:
                graphs.add_capture(stream, graphs.SeenCapture(earlier_work, hold))
                hold.keep([each for each in _allocations_for(stream.index) if each.is_lent])

    return begin_capture


def _allocations_for(index: int) -> list[Allocation]:
    """Those on a device, and those in pinned memory, which any device can reach."""
    own = ledger.accounts.get(f"cuda:{index}")
    pinned = [each for name, each in dict(ledger.pinned_accounts).items() if name.startswith("cuda")]
    pools = [pool for pool in ledger.pools() if pool.totals is own or pool.totals in pinned]
    return [each for pool in pools for each in pool.allocations()]

"""The guard bytes of one allocation: writing the pattern, and reading it back."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Region
from ..buffers import transfers
from . import damage
from .damage import Damage, Layout, Writes

if TYPE_CHECKING:
    import weakref

    from numpy.typing import NDArray

    from ..._native.allocation import Allocation
    from ..._native.sites import CallSite
    from ..backend import Device
    from ..ledger import Account
    from ..ordering.queues import Fence

FRONT, BACK = 512, 4096  # The least number of guard bytes on each side.
_UNSET = b"\xff"
_CHUNK = 2 << 20
# Reading all of a large freed block from a GPU would cost far more than the kernels that used it.
_READ_WHOLE_UP_TO, _WINDOWS, _WINDOW = 256 << 10, 8, 16 << 10

# The pattern is an ordinary small number, because `x += 1` would leave a NaN as it is. Its first byte differs
# between allocations, so that `y[i] = x[i]` shows when both run past their ends.
_patterns = itertools.cycle([bytes([low, 0xD3, 0xB7, 0xBD]) for low in range(0x91, 0xB0)])


class Guards:
    """It must not refer to its allocation, which the cycle collector cannot see into."""

    def __init__(self, device: Device, account: Account, allocation: Allocation) -> None:
        assert allocation.segment is not None
        self.layout: Layout | None = None
        self.taken_at: CallSite | None = None
        self.found: list[Damage] = []
        self.claims: dict[str, weakref.ref[Any]] = {}  # Who is reading or filling the block.
        self.fences: list[Fence] | None = None  # Once it is freed: the program's last work on it.
        self.is_sealed = False  # Whether the data has been replaced by the pattern.
        self._device, self._account = device, account
        self._pattern = next(_patterns)
        # A whole OpenCL buffer may be twice the request, which is too much guard to read from a GPU.
        size = allocation.block_size
        size = size if device.is_cpu else min(size, allocation.extent + BACK)
        self._size = size - size % len(self._pattern)
        self._start, self._end = allocation.front, allocation.front + allocation.nbytes
        self._block = device.span(allocation.segment.memory, allocation.offset - self._start, self._size)

    def describe(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.layout = Layout(shape, dtype)

    @property
    def _itemsize(self) -> int:
        return self.layout.dtype.itemsize if self.layout else 1

    def raise_damage(self) -> None:
        damage.raise_any(self.found)

    def forget_block(self) -> None:
        """A closed buffer keeps this object, and must not keep a segment or a queue through it."""
        self._block = self.fences = None

    def arm(self) -> None:
        """Write both guards, and mark the data as not set."""
        self._fill(0, self._start, self._pattern)
        self._fill(self._end, self._size, self._pattern)
        self._fill(self._start, self._end, _UNSET)
        self._finish()

    def write(self, content: NDArray[np.uint8]) -> None:
        """Give the data its first content, before the program has any work on it."""
        self._device.service_queue().upload(self._block, self._start, content)

    def seal(self) -> None:
        self._fill(self._start, self._end, self._pattern)
        self._finish()
        self.is_sealed = True

    def inspect(self, allocation: Allocation, *, is_awaited: bool) -> None:
        """Record any damage, and mend it so that it is found once. A sealed block's data counts too."""
        if self.is_sealed and not any(self._changes(*each) for each in self._windows()):  # The usual case.
            return
        parts = [(self._end, self._size), (0, self._start)]
        for start, end in [(self._start, self._end)] * self.is_sealed + parts:
            if (writes := self._changes(start, end)) is None:
                continue
            # The offsets of the written elements, from the start of the block.
            low = self._start + writes.first * self._itemsize
            high = self._start + (writes.last + 1) * self._itemsize
            is_cut = low <= 0 or high >= self._size
            text = damage.wording(allocation, self.layout, writes, self.taken_at, is_cut=is_cut)
            self.found = [each for each in self.found if not each.was_raised]
            self.found.append(Damage(text, allocation, writes.nbytes, self._account))
            damage.record(self.found[-1], is_awaited=is_awaited)
            self._mend(start, end)

    def _windows(self) -> list[tuple[int, int]]:
        """The parts of a sealed block to look at. They are evenly spaced, and take in both guards."""
        if self._device.is_cpu or self._size <= _READ_WHOLE_UP_TO:
            return [(0, self._size)]
        spread = [(self._end - _WINDOW) * number // (_WINDOWS - 1) for number in range(_WINDOWS)]
        starts = [start - start % len(self._pattern) for start in spread]
        return [*[(start, start + _WINDOW) for start in starts[:-1]], (starts[-1], self._size)]

    def _fill(self, start: int, end: int, pattern: bytes) -> None:
        """The pattern lies on a grid from the block's start, so the range widens to whole repeats."""
        start, end = start - start % len(pattern), end + -end % len(pattern)
        region = Region(None, self._device.service_queue(), self._block, start, end - start, None)
        transfers.fill(region, pattern, self._device.max_pattern)

    def _finish(self) -> None:
        self._device.service_queue().record().synchronize()

    def _expected(self, start: int, count: int) -> bytes:
        phase = start % len(self._pattern)
        return (self._pattern * (count // len(self._pattern) + 2))[phase : phase + count]

    def _mend(self, start: int, end: int) -> None:
        # Not a fill, which could widen into the last bytes of the data.
        for offset in range(start, end, _CHUNK):
            expected = np.frombuffer(self._expected(offset, min(_CHUNK, end - offset)), np.uint8)
            self._device.service_queue().upload(self._block, offset, expected)

    def _changes(self, start: int, end: int) -> Writes | None:
        queue = self._device.service_queue()
        word = int.from_bytes(self._pattern, "little")
        chunk = np.empty(min(end - start, _CHUNK), np.uint8)
        total: Writes | None = None
        for offset in range(start, end, _CHUNK):
            host = chunk[: end - offset]
            queue.download(host, self._block, offset)
            if not (offset | host.size) % len(self._pattern) and _is_all(host.view("<u4"), word):
                continue
            changed = np.flatnonzero(host != np.frombuffer(self._expected(offset, host.size), np.uint8))
            if changed.size:
                writes = Writes.at(changed + (offset - self._start), self._itemsize)
                total = writes if total is None else total.then(writes)
        return total


def _is_all(words: NDArray[Any], word: int) -> bool:
    return bool(words.min() == word == words.max())  # Faster than ==, which would make an array.

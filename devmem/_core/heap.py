"""Cuts blocks from driver segments and takes them back. Called only inside the gate.

A block is in one of four places: leased; on a quick list, whole, for the next request of its size on its
lane; pending, until the fences of several lanes pass; or free, merged with its neighbours. A free block
with a `lane` may still have work queued there, so only that lane may take it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .backend import Fence, all_done
from .blocks import SMALL, Block, FreeList, Segment, Shelf
from .departures import Departure
from .gate import gate

if TYPE_CHECKING:
    from collections.abc import Callable

    from .backend import Device, Lane
    from .ledger import Account

# A large request readily splits a segment fetched for up to this many times its size: if in use, and if idle.
_SPLIT_RATIO, _IDLE_SPLIT_RATIO = 32, 2
_POLLS = 16


class Heap:
    def __init__(self, device: Device, account: Account, limit: int) -> None:
        self.device = device
        self.account = account
        self.limit = limit
        self.arena: object = None
        self.index = device.index
        self.current_index = device.current_index
        self.current_queue = device.current_queue
        # The default lane when last asked for, and the library's current queue that it stood for.
        self.usual_lane: Lane | None = None
        self.usual_queue: Any = None
        self.caching = True
        self._last_tag = -1
        self.reserved = self.in_use = self.peak = 0
        self.segments: dict[Segment, None] = {}
        self._quick: dict[int, Shelf] = {}
        self._clear()

    def _clear(self) -> None:
        for shelf in self._quick.values():
            shelf.lane = shelf.top = None
        self._quick = {}
        self._shelf: Shelf | None = None  # The last one used.
        self._large_keys: list[int] = []
        self._large, self._small = FreeList(), FreeList()
        self._pending: dict[Block, None] = {}

    def _free(self, small: bool) -> FreeList:
        return self._small if small else self._large

    def leases(self) -> list[Any]:
        found = [block.lease for segment in list(self.segments) for block in list(segment.taken)]
        return [lease for lease in found if lease is not None]

    def pop_quick(self, size: int, lane: Lane) -> Block | None:
        shelf = self._shelf
        if shelf is None or shelf.size != size or shelf.lane is not lane:
            shelf = self._shelf = self._quick.get(lane.tag + size)
        block = None if shelf is None else shelf.top
        if shelf is not None and block is not None:
            shelf.top, block.below = block.below, None
        return block

    def push_quick(self, block: Block) -> bool:
        """Take back a leased block if its quick list exists. Calls no Python code and allocates no object."""
        shelf = block.shelf
        if shelf is None or shelf.lane is None or not self.caching:
            return False
        self._vacate(block)
        block.below, shelf.top = shelf.top, block
        return True

    def occupy(self, block: Block, lease: Any) -> None:
        block.lease = lease
        block.segment.users += 1
        self.in_use += block.size
        if self.in_use > self.peak:
            self.peak = self.in_use

    def _vacate(self, block: Block) -> None:
        block.lease = None
        block.segment.users -= 1
        self.in_use -= block.size

    def give(self, block: Block, lane: Lane, others: dict[Lane, None] | None) -> None:
        """Take back a leased block that was used on `lane` and `others`."""
        if lane.in_order and not others and self.caching and block.segment.shared:
            key = lane.tag + block.size
            shelf = self._quick.get(key)
            if shelf is None:
                shelf = self._quick[key] = Shelf(lane, block.size)
                if block.size >= SMALL:
                    self._large_keys.append(key)
            block.shelf = shelf
            self.push_quick(block)
            return
        block.fences = [Fence(each) for each in (lane, *(others or ()))]
        block.lane = None
        self._vacate(block)
        self._pending[block] = None
        segment = block.segment
        if not segment.users and not (self.caching and segment.shared):
            self.drop(segment)

    def find(self, size: int, lane: Lane) -> Block | None:
        """The best fit among the blocks that `lane` can use at once."""
        block = self.pop_quick(size, lane)
        if block is not None:
            return block
        if self._pending:
            self._poll(_POLLS)
        # Small blocks stay on their quick lists while there is other room: loops ask for them again.
        self._flush(self._large_keys)
        # Fences take a moment to pass, so they are set when the lane changes, before the memory is needed.
        if lane.tag != self._last_tag:
            self._last_tag = lane.tag
            self._sweep(lane)
        block = self._fit(size, lane)
        if block is None:
            self._flush(list(self._quick))
            if len(self.device.lanes) > 1:
                self._sweep(lane)
            block = self._fit(size, lane)
        return block

    def find_where(self, size: int, lane: Lane, allowed: Callable[[Segment], bool]) -> Block | None:
        """After `find` has failed: a fit in a segment that is kept for requests of another size."""
        for block in self._large.blocks + self._small.blocks:
            if size <= block.size and (block.lane or lane) is lane and allowed(block.segment):
                return self._cut(block, size, lane)
        return None

    def find_behind(self, size: int, lane: Lane) -> Block | None:
        """After `find` has failed: a fit that other lanes are still using, with `lane` made to wait."""
        for block in list(self._pending) + self._free(size < SMALL).blocks:
            if block.fences and size <= block.size and self._suits(block.segment, size):
                for fence in block.fences:
                    lane.wait(fence.event())
                if block in self._pending:
                    del self._pending[block]
                    block.lane, block.fences = lane, [Fence(lane)]
                    block = self._release(block)
                return self._cut(block, size, lane)
        return None

    def _suits(self, segment: Segment, size: int) -> bool:
        if size < SMALL or segment.small:
            return segment.small and size < SMALL
        return segment.unit <= size * (_SPLIT_RATIO if segment.users else _IDLE_SPLIT_RATIO)

    def _fit(self, size: int, lane: Lane) -> Block | None:
        free = self._free(size < SMALL)
        for index in range(free.position(size, 0, 0), len(free.blocks)):
            block = free.blocks[index]
            if (block.lane is None or block.lane is lane) and self._suits(block.segment, size):
                return self._cut(block, size, lane)
        return None

    def _cut(self, block: Block, size: int, lane: Lane) -> Block:
        self._free(block.segment.small).remove(block)
        if block.size > size:
            rest = Block(block.segment, block.offset + size, block.size - size)
            rest.lane, rest.fences = block.lane, block.fences
            rest.before, rest.after = block, block.after
            if block.after is not None:
                block.after.before = rest
            block.after, block.size = rest, size
            self._free(rest.segment.small).add(rest)
        block.lane = lane
        block.fences = block.view = block.shelf = None
        block.segment.taken[block] = None
        return block

    def _release(self, block: Block) -> Block:
        """Put a block on its free list, merged with each neighbour that waits for no other lane."""
        block.segment.taken.pop(block, None)
        block.view = None
        before, after, free = block.before, block.after, self._free(block.segment.small)
        if after is not None and self._joins(block, after):
            free.remove(after)
            self._absorb(block, after)
        if before is not None and self._joins(block, before):
            free.remove(before)
            self._absorb(before, block)
            block = before
        free.add(block)
        return block

    def _joins(self, block: Block, other: Block) -> bool:
        return other.free and (other.lane is block.lane or other.lane is None or block.lane is None)

    def _absorb(self, block: Block, after: Block) -> None:
        if block.lane is None:
            block.lane, block.fences = after.lane, after.fences
        elif after.lane is not None and after.fences is not block.fences:
            block.fences = None
        block.size += after.size
        block.after = after.after
        if after.after is not None:
            after.after.before = block
        after.before = after.after = after.lane = None

    def _flush(self, keys: list[int]) -> None:
        while keys:
            key = keys.pop()
            shelf = self._quick.get(key)
            if shelf is not None:
                block, shelf.lane, shelf.top = shelf.top, None, None
                del self._quick[key]
                while block is not None:
                    below, block.below = block.below, None
                    self._release(block)
                    block = below

    def _poll(self, patience: int) -> None:
        passed = []
        for block in self._pending:
            if all_done(block.fences or ()):
                passed.append(block)
            elif not (patience := patience - 1):
                break
        for block in passed:
            del self._pending[block]
            block.fences = None
            self._release(block)

    def _sweep(self, asking: Lane | None) -> list[Fence]:
        """Open to all the free blocks whose lane has caught up. Returns the fences still to pass."""
        fresh: dict[Lane, list[Fence]] = {}
        passed: dict[Fence, bool] = {}
        for block in self._large.blocks + self._small.blocks:
            if not block.free or block.lane is None or block.lane is asking:
                continue
            if block.fences is None:
                if block.lane not in fresh:
                    fresh[block.lane] = [Fence(block.lane)]
                block.fences = fresh[block.lane]
            fence = block.fences[0]
            if fence not in passed:
                passed[fence] = fence.done()
            if passed[fence]:
                self._free(block.segment.small).remove(block)
                block.lane = block.fences = None
                self._release(block)
        return [fence for fence, done in passed.items() if not done]

    def awaited(self, lane: Lane) -> list[Fence]:
        """Every fence that keeps memory from `lane`."""
        self._flush(list(self._quick))
        self._poll(-1)
        return self._sweep(lane) + [fence for block in self._pending for fence in block.fences or ()]

    def add(self, segment: Segment) -> None:
        self.account.heaps[self] = None
        self.segments[segment] = None
        self.reserved += segment.size
        self.account.reserved += segment.size
        self.account.driver_allocs += segment.size > 0

    def take_first(self, segment: Segment, size: int, lane: Lane) -> Block:
        segment.first = Block(segment, 0, segment.size)
        self._free(segment.small).add(segment.first)
        return self._cut(segment.first, size, lane)

    def idle(self, lane: Lane | None) -> list[Segment]:
        """The segments with no lease. Given a lane, only those that no other lane is still using."""
        self._flush(list(self._quick))
        return [
            segment
            for segment in self.segments
            if not segment.users and (lane is None or self._is_quiet(segment, lane))
        ]

    def _is_quiet(self, segment: Segment, lane: Lane) -> bool:
        block = segment.first
        while block is not None and block.free and (block.lane or lane) is lane:
            block = block.after
        return block is None

    def drop(self, segment: Segment) -> None:
        """Take an idle segment off the books, and have it freed once the gate is left."""
        if segment.shared:
            self._flush(list(self._quick))
        del self.segments[segment]
        fences: list[Fence] = []
        lanes: dict[Lane, None] = {}
        block = segment.first
        while block is not None:
            if block.free:
                self._free(segment.small).remove(block)
            self._pending.pop(block, None)
            if block.fences is not None:
                fences += block.fences
            elif block.lane is not None:
                lanes[block.lane] = None
            after = block.after
            # Cut the cycles, so that queues and native views go now and not at the next collection.
            block.before = block.after = block.lane = block.fences = block.view = None
            block = after
        segment.taken.clear()
        self.reserved -= segment.size
        self.account.reserved -= segment.size
        if segment.size:
            fences += [Fence(lane) for lane in lanes]
            departure = Departure(self, segment.memory, segment.size, fences)
            self.account.departures.append(departure)
            gate.chores.append(departure.free)
        segment.memory = segment.first = None
        if not self.segments:
            del self.account.heaps[self]

    def settle(self) -> None:
        if not self.caching:
            for segment in self.idle(None):
                self.drop(segment)

    def rebuild(self) -> None:
        """Start again from the leased and pending blocks. The rest waits for every lane."""
        fences = [Fence(lane) for lane in self.device.known_lanes() if lane.in_order]
        # A block that was half way between two places may hold the only record of its fences.
        for segment in self.segments:
            fences += [fence for block in segment.taken for fence in block.fences or ()]
        fences = [fence for fence in dict.fromkeys(fences) if not fence.done()]
        self._clear()
        self.reserved = self.in_use = 0
        for segment in self.segments:
            self._relink(segment, fences)
        self.account.reserved += self.reserved
        for segment in self.idle(None):
            if not (self.caching and segment.shared):
                self.drop(segment)

    def _relink(self, segment: Segment, fences: list[Fence]) -> None:
        leased = sorted([(block.offset, block) for block in segment.taken if block.lease is not None])
        chain: list[Block] = []
        end = segment.users = 0
        for offset, block in [*leased, (segment.size, None)]:
            if offset > end:
                gap = Block(segment, end, offset - end)
                gap.fences = fences
                self._pending[gap] = None
                chain.append(gap)
            if block is not None:
                self.occupy(block, block.lease)
                chain.append(block)
                end = offset + block.size
        for index, block in enumerate(chain):
            block.before = chain[index - 1] if index else None
            block.after = chain[index + 1] if index + 1 < len(chain) else None
        segment.first = chain[0] if chain else None
        segment.taken = dict.fromkeys(chain)
        self.reserved += segment.size

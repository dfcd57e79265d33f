"""The pieces that a heap deals in, and the two kinds of list that hold them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backend import Fence, Lane

SMALL = 256 << 10  # Requests below this have segments of their own, so that they pin no large one.


class Segment:
    def __init__(self, memory: Any, size: int, number: int, unit: int, shared: bool) -> None:
        self.memory = memory
        self.size = size
        self.number = number
        self.unit = unit  # The request that it was fetched for.
        self.small = unit < SMALL
        self.shared = shared  # If not, it serves one lease and then goes back to the driver.
        self.recurring = False
        self.users = 0
        self.first: Block | None = None
        # The blocks that are not free. With their leases, this is all that `rebuild` trusts.
        self.taken: dict[Block, None] = {}


class Block:
    def __init__(self, segment: Segment, offset: int, size: int) -> None:
        self.segment = segment
        self.offset = offset
        self.size = size
        self.before: Block | None = None
        self.after: Block | None = None
        self.lease: Any = None
        self.lane: Lane | None = None
        self.fences: list[Fence] | None = None
        self.shelf: Shelf | None = None
        self.below: Block | None = None
        self.free = False  # Whether it is on a free list.
        self.view: Any = None  # For the back end: a native object worth keeping while the block is whole.


class Shelf:
    """A quick list: a stack of blocks of one size, last used on one in-order lane."""

    def __init__(self, lane: Lane, size: int) -> None:
        self.lane: Lane | None = lane  # None once it is flushed, though leased blocks still point to it.
        self.size = size
        self.top: Block | None = None


class FreeList:
    """Free blocks by size. Among equals, the oldest segment and then the lowest offset come first."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def position(self, size: int, number: int, offset: int) -> int:
        """The index of the first block that does not come before these."""
        low, high = 0, len(self.blocks)
        while low < high:
            middle = (low + high) >> 1
            block = self.blocks[middle]
            if block.size != size:
                is_before = block.size < size
            elif block.segment.number != number:
                is_before = block.segment.number < number
            else:
                is_before = block.offset < offset
            if is_before:
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, block: Block) -> None:
        block.free = True
        self.blocks.insert(self.position(block.size, block.segment.number, block.offset), block)

    def remove(self, block: Block) -> None:
        del self.blocks[self.position(block.size, block.segment.number, block.offset)]
        block.free = False

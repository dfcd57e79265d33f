"""CuPy pointers that tell devmem when their last user goes. Made for every array, so compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cupy.cuda import BaseMemory, MemoryPointer

if TYPE_CHECKING:
    from ..._core.lease import Lease


class LeasedMemory(BaseMemory):
    """Arrays, views and DLPack capsules all keep this alive, and it keeps the lease's token."""

    __slots__ = ("held",)

    held: tuple[Lease, object]


def pointer_to(lease: Lease, token: object) -> Any:
    block, memory = lease.block, LeasedMemory()
    if block is not None and lease.nbytes:
        memory.ptr = block.segment.memory.ptr + block.offset
        memory.size = lease.nbytes
    memory.device_id = lease.heap.index
    memory.held = (lease, token)
    return MemoryPointer(memory, 0)

"""CuPy pointers that tell devmem when their last user goes. Made for every array, so compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cupy.cuda import BaseMemory, MemoryPointer

from ..._core.lease import new_token
from ..._core.ledger import Sighting

if TYPE_CHECKING:
    from collections.abc import Callable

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


class WatchedMemory(BaseMemory):
    """Stands for another allocator's memory, which takes no weak reference, and frees it by dying."""

    __slots__ = ("held",)

    held: tuple[BaseMemory, object]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "held")[0], name)


class Watcher:
    """An allocator that passes each request on unchanged, and puts the result on the books."""

    def __init__(self, inner: Callable[[int], Any], accounts: Any) -> None:
        self.inner = inner
        self._accounts = accounts  # By device number, and `active` until the hooks are undone.

    def __call__(self, size: int) -> Any:
        pointer = self.inner(size)
        real = pointer.mem
        if not size or type(real) is LeasedMemory or type(real) is WatchedMemory or not self._accounts.active:
            return pointer
        memory, token = WatchedMemory(), new_token()
        memory.ptr, memory.size, memory.device_id = real.ptr, real.size, real.device_id
        memory.held = (real, token)
        Sighting(self._accounts[real.device_id], size, token)
        return MemoryPointer(memory, pointer.ptr - real.ptr)

from collections.abc import Callable

from typing_extensions import disjoint_base

class OutOfMemoryError(MemoryError):
    def __init__(self, size: int, total: int, limit: int = 0) -> None: ...

@disjoint_base
class BaseMemory:
    ptr: int
    size: int
    device_id: int

class Memory(BaseMemory):
    def __init__(self, size: int) -> None: ...

@disjoint_base
class MemoryPointer:
    ptr: int
    device_id: int
    mem: BaseMemory
    def __init__(self, mem: BaseMemory, offset: int) -> None: ...

@disjoint_base
class MemoryPool:
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def free_all_blocks(self, stream: object = None) -> None: ...
    def free_bytes(self) -> int: ...
    def total_bytes(self) -> int: ...

def get_allocator() -> Callable[[int], MemoryPointer]: ...
def set_allocator(allocator: Callable[[int], MemoryPointer] | None = None) -> None: ...

from typing_extensions import disjoint_base

class PinnedMemory:
    ptr: int
    def __init__(self, size: int, flags: int = 0) -> None: ...

@disjoint_base
class PinnedMemoryPointer:
    def __init__(self, mem: PinnedMemory, offset: int) -> None: ...

@disjoint_base
class PinnedMemoryPool:
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def free_all_blocks(self) -> None: ...

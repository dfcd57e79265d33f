from collections.abc import Callable
from typing import Any, final

from cupy.cuda import BaseMemory
from cupy.cuda.memory import MemoryPool

from ..._native.allocation import Keepalive

class WatchedMemory(BaseMemory):
    __slots__ = ("keepalive", "real")
    keepalive: Keepalive
    real: BaseMemory
    def __getattr__(self, name: str) -> Any: ...

@final
class Watcher:
    def __init__(
        self,
        inner: Callable[[int], Any],
        allocate: Callable[[int], Any],
        pool: MemoryPool | None,
        tracker: object,
    ) -> None: ...
    @property
    def inner(self) -> Callable[[int], Any]: ...
    def __call__(self, size: int) -> Any: ...

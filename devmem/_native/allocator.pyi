from collections.abc import Callable
from typing import Any, TypeVar, final

from .allocation import TrackedPool
from .block_pool import FreeList

_List = TypeVar("_List", bound=FreeList)

@final
class Allocator:
    def __init__(
        self,
        pool: TrackedPool[_List],
        queue: Any,
        successor: Callable[[], TrackedPool[_List]],
        error: type[MemoryError],
    ) -> None: ...
    def __call__(self, nbytes: int) -> Any: ...

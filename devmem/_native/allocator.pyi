from collections.abc import Callable
from typing import Any, TypeVar, final

from .allocation import NativePool
from .block_pool import FreeList

_List = TypeVar("_List", bound=FreeList)

@final
class Allocator:
    def __init__(
        self,
        pool: NativePool[_List],
        queue: Any,
        successor: Callable[[], NativePool[_List]],
        error: type[MemoryError],
    ) -> None: ...
    def __call__(self, nbytes: int) -> Any: ...

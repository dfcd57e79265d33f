from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, final

_Pool = TypeVar("_Pool")
_Entry = TypeVar("_Entry", bound=tuple[object, ...])

@final
class Routes(Generic[_Pool]):
    def __init__(self, entered: ContextVar[tuple[_Entry, ...]], search: Callable[[Any], _Pool]) -> None: ...
    def clear(self) -> None: ...
    def pool_for(self, queue: Any) -> _Pool: ...

def note_entry() -> None: ...

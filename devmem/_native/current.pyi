from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar, final

from .allocation import AllocationList

_Pool = TypeVar("_Pool")
_Entry = TypeVar("_Entry", bound=tuple[object, ...])

@final
class Routes(Generic[_Pool]):
    def __init__(self, entered: ContextVar[tuple[_Entry, ...]], search: Callable[[Any], _Pool]) -> None: ...
    def clear(self) -> None: ...
    def pool_for(self, queue: Any) -> _Pool: ...

def note_entry() -> None: ...

_Resource = TypeVar("_Resource")

innermost_entry: ContextVar[ScopeEntry[Any] | None]

@final
class ScopeEntry(AllocationList, Generic[_Resource]):
    open: bool
    @classmethod
    def __class_getitem__(cls, item: object) -> type: ...
    @property
    def parent(self) -> Self | None: ...
    @property
    def resources(self) -> dict[_Resource, None]: ...
    @property
    def by_value(self) -> dict[int, dict[_Resource, None]]: ...
    def nearest_open(self) -> Self | None: ...

def current_entry() -> ScopeEntry[Any] | None: ...

from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar, final

from .allocation import AllocationList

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

from collections.abc import Callable
from enum import IntEnum
from types import CodeType
from typing import final

class Origin(IntEnum):
    DEVMEM = 0
    PLUMBING = 1
    LIBRARY = 2
    USER = 3

def describe(file: str, line: int, function: str) -> str: ...

@final
class CallSite:
    @property
    def key(self) -> tuple[str, int, str]: ...
    @property
    def code(self) -> CodeType | None: ...
    @property
    def offset(self) -> int: ...
    @property
    def origin(self) -> int: ...

@final
class SiteFinder:
    def __init__(self, origin_of: Callable[[str], Origin]) -> None: ...
    def caller(self) -> CallSite: ...
    def user(self) -> CallSite: ...
    def other_threads(self) -> dict[int, list[CallSite]]: ...

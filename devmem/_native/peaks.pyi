from typing import final

from typing_extensions import disjoint_base

@disjoint_base
class Tally:
    @property
    def count(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class Peaks: ...

@final
class Peak:
    def __new__(cls, peaks: Peaks, total: int) -> Peak: ...
    @property
    def nbytes(self) -> int: ...
    def shares(self) -> tuple[int, list[tuple[Tally, int, int, int, int]]]: ...

from collections.abc import Callable
from typing import final

from .history import History
from .peaks import Peaks, Tally
from .sites import CallSite, SiteFinder

@final
class Clock:
    @property
    def steps(self) -> int: ...
    @property
    def launches(self) -> int: ...

@final
class StackTotals(Tally):
    notice_at: int
    @property
    def calls(self) -> tuple[CallSite, ...]: ...
    @property
    def site(self) -> CallSite: ...
    @property
    def device(self) -> object: ...
    @property
    def history(self) -> History: ...
    @property
    def most(self) -> int: ...
    @property
    def allocations(self) -> int: ...
    @property
    def collected_count(self) -> int: ...
    @property
    def collected_bytes(self) -> int: ...
    @property
    def first_launch(self) -> int: ...
    @property
    def last_launch(self) -> int: ...

@final
class StackTable:
    def __init__(
        self,
        sites: SiteFinder,
        peaks: Peaks,
        clock: Clock,
        waiting_calls: Callable[[bool], list[CallSite]],
    ) -> None: ...
    @property
    def stacks(self) -> list[StackTotals]: ...

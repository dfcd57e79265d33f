from collections.abc import Callable
from traceback import StackSummary
from typing import Any, NamedTuple, final

from typing_extensions import disjoint_base

from .peaks import Peak, Peaks, Tally
from .sites import CallSite, SiteFinder
from .stacks import Clock, StackTable, StackTotals

class SiteReading(NamedTuple):
    key: tuple[str, int, str]
    label: str | None
    total_bytes: int  # On the device, and so without what is spilled.
    total_count: int
    live_bytes: int
    live_count: int
    retained_bytes: int
    external_bytes: int
    external_count: int
    spilled_bytes: int
    spilled_count: int

class DeviceReading(NamedTuple):
    reserved: int
    peak: int
    leaked_count: int
    driver_allocs: int
    sites: list[SiteReading]

@disjoint_base
class ProcessTotals:
    forked: bool
    stacks: StackTable | None
    notice_above: int
    observer: Callable[[StackTotals], None] | None
    on_new_thread: Callable[[Any], None] | None
    capture_stack: Callable[[], StackSummary] | None
    sanitizer: Callable[..., None] | None
    run_limit_for: Callable[[int], int] | None
    pooling: bool
    def __init__(self, sites: SiteFinder) -> None: ...
    def diverts(self, is_default: bool) -> bool: ...
    def follow_peak(self) -> Peak: ...
    @property
    def peaks(self) -> Peaks: ...
    @property
    def clock(self) -> Clock: ...
    def stamp_queue(self, stamps: dict[Any, int], queue: object) -> None: ...
    @property
    def lent_count(self) -> int: ...
    @property
    def queue_stamp(self) -> int: ...
    @property
    def sites(self) -> SiteFinder: ...
    @property
    def in_use(self) -> int: ...
    @property
    def peak(self) -> int: ...
    @property
    def external(self) -> int: ...
    @property
    def serial(self) -> int: ...
    def note_collection(self, phase: str, info: dict[str, int]) -> None: ...

@disjoint_base
class DeviceTotals:
    def __init__(self, process: ProcessTotals, on_host: bool = False) -> None: ...
    @property
    def process(self) -> ProcessTotals: ...
    @property
    def in_use(self) -> int: ...
    @property
    def reserved(self) -> int: ...
    @property
    def external(self) -> int: ...
    @property
    def spilled(self) -> int: ...
    @property
    def most_spilled(self) -> int: ...
    @property
    def on_host(self) -> bool: ...
    def site_totals(self, site: CallSite, label: str | None) -> SiteTotals: ...
    def read(self) -> DeviceReading: ...

@final
class SiteTotals(Tally):
    forgotten: bool
    def __init__(self, device: DeviceTotals, key: tuple[str, int, str], label: str | None) -> None: ...
    @property
    def device(self) -> DeviceTotals: ...
    @property
    def key(self) -> tuple[str, int, str]: ...
    @property
    def label(self) -> str | None: ...

"""What one process saves about itself: facts, and no verdicts. They are plain JSON values.

Only the run that wrote a record reads it, so this format can change freely.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, cast

if TYPE_CHECKING:
    from .._diagnostics.growth import Stretch
    from .timeline import Point

Line: TypeAlias = tuple[str, int, str]  # The file, the line's number and the function.
# What spilling had to do with a failed allocation.
Spilling: TypeAlias = Literal["", "would help", "host is full", "held by handles"]


class Holder(TypedDict):
    """Who holds some memory."""

    name: str  # Of the one that holds the most. May be empty.
    nbytes: int
    accident: str  # The well-known way in which it holds it by mistake, and the advice. Both may be empty.
    advice: str
    cycle: str
    paths: Sequence[str]
    is_from_earlier: bool  # Whether it was found while the memory grew, and not at the end.


class Stack(TypedDict):
    """One call stack on one device."""

    line: Line
    callers: Sequence[Line]
    library: str  # The file of the C library that allocates, if one does.
    device: str
    on_host: bool
    count: int
    nbytes: int
    most: int
    allocations: int
    steps: int
    stride: int
    history: Sequence[Stretch]  # Empty unless it has risen.
    last_step: int
    first_launch: int  # The process's launches at its first step, and at its last.
    last_launch: int
    is_in_comprehension: bool
    collected_count: int  # What the cycle collector freed.
    collected_bytes: int
    holder: Holder | None


class TensorHolder(TypedDict):
    name: str
    example: str
    advice: str
    device: str
    tensor_count: int
    nbytes: int
    has_graphs: bool
    is_model: bool
    line: Line | None


class Tensors(TypedDict):
    """PyTorch's tensors on one device. The clock of their history is PyTorch's count of its allocations."""

    device: str
    allocations: int
    history: Sequence[Stretch]
    holders: Sequence[TensorHolder]  # As they were at the search that found the most.


class Cache(TypedDict):
    """What one allocator has on one device."""

    owner: str
    in_use: int
    cached: int
    how_to_empty: str


class KeptBlock(TypedDict):
    """Cached memory that cannot go back to the driver, as a line's small arrays lie inside it."""

    owner: str
    line: Line
    own_bytes: int
    kept_bytes: int


class Pinned(TypedDict):
    owner: str
    line: Line  # The one that locked the most.
    most: int
    nbytes: int


class Device(TypedDict):
    id: str
    name: str
    total_bytes: int
    in_use: int
    room: int  # What it can still take.
    pinned_bytes: int
    spilled_bytes: int
    most_spilled: int
    thrashed: Sequence[tuple[Line, int]]  # The bytes that each line's buffers brought back again and again.
    untracked: int | None
    obstacle: str  # Why untracked memory cannot be measured, if it cannot.
    caches: Sequence[Cache]
    kept_blocks: Sequence[KeptBlock]
    hooked_library: str
    largest_pool: int  # The most that this library's pool has held,
    pool_line: Line | None  # the line that made it grow the most,
    stream_count: int  # and the streams that it has served.
    fresh_arrays: int  # Those that PyOpenCL took straight from the driver.
    fresh_bytes: int
    contexts: Sequence[tuple[Line, int]]  # How many each line has made.
    pinned: Sequence[Pinned]


class Loss(TypedDict):
    """The untracked memory that rose while one stack ran, and was never given back. Times are in seconds."""

    calls: Sequence[Line]
    is_in_loop: bool
    nbytes: int
    at_last_rise: int
    crest: int  # The most that it had before a deep fall.
    is_in_plumbing: bool  # Whether most of it rose inside CuPy, PyOpenCL or the standard library.
    samples: int  # That showed a rise,
    repeats: int  # and the separate times that it rose.
    first: float
    last: float
    last_seen: float
    first_level: int  # Of the whole process.
    last_level: int
    floors: Sequence[tuple[int, float]]  # Sizes, each with the time since which it has never been smaller.


class Untracked(TypedDict):
    """What one meter shows beyond the books."""

    device: str
    is_on_the_books: bool  # Whether devmem has seen that device in use.
    nbytes: int
    is_whole_card: bool
    counts_host_memory: bool
    losses: Sequence[Loss]


class Held(TypedDict):
    """What one line holds."""

    line: Line
    device: str
    count: int
    nbytes: int
    holder: Holder | None


class Card(TypedDict):
    """Another device of the same kind."""

    id: str
    in_use: int
    is_open: bool  # Whether the program has a context on it.
    threads: Sequence[str]


class Shortage(TypedDict):
    """A failed allocation, and where the device's memory was at that moment."""

    device: str
    line: Line
    library: str
    nbytes: int  # 0 if devmem saw only the error,
    message: str  # whose first line this is then.
    count: int
    limit: tuple[str, int, int] | None  # Where it is set, its size, and what counted against it.
    total_bytes: int
    largest: int  # The device's largest buffer.
    free_bytes: int | None  # By the driver.
    in_use: int
    untracked: int | None  # Of this process, on a GPU.
    held: Sequence[Held]  # The largest lines.
    caches: Sequence[Cache]
    kept_blocks: Sequence[KeptBlock]
    tensor_holders: Sequence[TensorHolder]
    temporaries: tuple[int, int]  # Of the expression that failed: their count and bytes.
    is_in_comprehension: bool
    backlog: int
    thread: str  # The one that asked,
    threads: Sequence[str]  # and those that had allocated on the device.
    other_cards: Sequence[Card]
    spilling: Spilling


class Fault(TypedDict):
    """A bad write that the sanitizer found, or a call that devmem refused. The first of `count` like it."""

    text: str
    advice: str
    line: Line
    library: str
    device: str | None
    nbytes: int
    count: int


class Backlog(TypedDict):
    """Memory that was released while queued work still used it."""

    most: int
    lines: Sequence[tuple[Line, int]]  # The most that each line had waiting, largest first.


class Peak(TypedDict):
    nbytes: int
    lines: Sequence[tuple[Line, int]]
    stacks: Sequence[tuple[Sequence[Line], int]]  # Each has its calls, outermost first.


class Crash(TypedDict):
    signal: str
    calls: Sequence[Line]  # The user's, innermost first.


class Record(TypedDict):
    pid: int
    name: str
    started: float  # Seconds since 1970.
    seconds: float  # Since then.
    finished: bool
    error: str | None  # The class of the exception that ended it.
    crash: Crash | None
    allocations: int
    steps: int
    launches: int
    peak_bytes: int  # With what only the libraries' own figures show.
    peak: Peak
    snapshot: dict[str, Any] | None
    sources: Sequence[tuple[Line, str]]
    stacks: Sequence[Stack]
    loops: Sequence[tuple[int, int]]  # The first and the last step of the busiest stacks.
    tensors: Sequence[Tensors]
    devices: Sequence[Device]
    untracked: Sequence[Untracked]
    shortages: Sequence[Shortage]
    failures: Sequence[float]  # When allocations failed.
    damage: Sequence[Fault]
    misuses: Sequence[Fault]
    left_open: Sequence[Held]
    finalized: Sequence[Held]
    backlog: Backlog
    is_sanitizing: bool
    unread_guards: int | None  # None until the sanitizer has made its last check.
    gaps: Sequence[str]  # What devmem failed to see.
    timeline: Sequence[Point]


def empty_record(pid: int, name: str, started: float) -> Record:
    return Record(
        pid=pid, name=name, started=started, seconds=0.0, finished=False, error=None, crash=None,
        allocations=0, steps=0, launches=0, peak_bytes=0, peak=Peak(nbytes=0, lines=(), stacks=()),
        snapshot=None, sources=(), stacks=(), loops=(), tensors=(), devices=(), untracked=(), shortages=(),
        failures=(), damage=(), misuses=(), left_open=(), finalized=(), backlog=Backlog(most=0, lines=()),
        is_sanitizing=False, unread_guards=None, gaps=(), timeline=(),
    )  # fmt: skip


def parse_record(data: bytes) -> Record:
    """Its lists become tuples again, so that a `Line` can be a key."""
    return cast("Record", json.loads(data, object_hook=lambda each: {k: _frozen(v) for k, v in each.items()}))


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if type(value) is list else value

"""Findings for memory that is not leaked, but is held for longer than the program needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.units import format_bytes, plural
from ..._native.sites import describe
from ..report import Finding, finding
from .growth import place_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..record import Device, KeptBlock, Line, Record

_PER_KIND = 10
_LOOP = 3  # Contexts from one line, allocations from one stack that a cycle held, or streams with a cache.
_MIN_CYCLE, _LARGE = 1 << 20, 64 << 20
_MUCH_PINNED = _MUCH_BACKLOG = 128 << 20
_CHURN_ARRAYS, _CHURN_BYTES, _CHURN_RATIO = 50, 256 << 20, 8
_HOW_TO_POOL = {
    "CuPy": "run with --pool, and with CuPy's default allocator",
    "PyOpenCL": "drop the arrays' allocator= and run with --pool",
}
FINISH = "Call queue.finish() in each step, or every few, so that the host does not run ahead of the device."


def cycles(record: Record) -> Iterator[Finding]:
    for stack in sorted(record["stacks"], key=lambda stack: -stack["collected_bytes"])[:_PER_KIND]:
        nbytes, count, holder = stack["collected_bytes"], stack["collected_count"], stack["holder"]
        if nbytes >= (_MIN_CYCLE if count >= _LOOP else _LARGE):
            cycle = f": {holder['cycle']}" if holder and holder["cycle"] else ""
            lines = [
                f"{format_bytes(nbytes)} on {stack['device']} waited for the cycle collector: "
                f"{plural(count, 'allocation')} from {place_of(stack).rstrip(',')}",
                f"A reference cycle held it{cycle}. The collector does not know how large device memory is, "
                f"so up to {format_bytes(stack['most'])} piled up.",
                "Break the cycle, or free the memory yourself when the object is done, "
                "or call gc.collect() each step.",
            ]
            yield finding("cycle", lines, stack["line"], nbytes, stack["device"])


def backlog(record: Record) -> Iterator[Finding]:
    most, lines = record["backlog"]["most"], record["backlog"]["lines"]
    if most < max(_MUCH_BACKLOG, 2 * record["peak"]["nbytes"] + 1) or not lines:
        return
    line = lines[0][0]
    stack = max(
        (each for each in record["stacks"] if each["line"] == line),
        key=lambda each: each["allocations"],
        default=None,
    )
    text = [
        f"{format_bytes(most)} was released, but queued work still kept it: "
        f"most of it from {place_of(stack).rstrip(',') if stack else describe(*line)}",
        f"The program never held more than {format_bytes(record['peak']['nbytes'])}. "
        "OpenCL frees a buffer only when the commands that use it have run.",
        FINISH,
    ]
    yield finding("backlog", text, line, most, stack["device"] if stack else None)


def context_loops(device: Device) -> Iterator[Finding]:
    for line, count in device["contexts"][:_PER_KIND]:
        if count >= _LOOP:
            lines = [
                f"{describe(*line)} made {count:,} contexts on {device['id']}",
                "Each one takes device memory, and drivers leak when contexts are made in a loop.",
                "Make one and reuse it, or run each step in devmem.isolated().",
            ]
            yield finding("contexts", lines, line, 0, device["id"])


def how_to_empty(device: Device) -> str:
    """For the hooked library's pool. It may have gone since, and then was the program's own."""
    calls = [each["how_to_empty"] for each in device["caches"] if each["owner"] == device["hooked_library"]]
    return (
        calls[0]
        if calls
        else f"your_pool.{'free_all_blocks' if device['hooked_library'] == 'CuPy' else 'free_held'}()"
    )


def is_spread_over_streams(device: Device, cached: int, peak: int) -> bool:
    """Whether each stream's share of a cache is about what the program needs."""
    return device["stream_count"] >= _LOOP and cached <= 2 * peak * device["stream_count"]


def why_it_hoards(device: Device, cached: int, peak: int) -> tuple[str, str]:
    """The reason that a pool's cache is large, and the fix."""
    library, empty = device["hooked_library"], how_to_empty(device)
    origin = f" from {describe(*device['pool_line'])}" if device["pool_line"] else ""
    if is_spread_over_streams(device, cached, peak):
        return (
            f"It keeps a separate cache for each stream, and the arrays{origin} were made on "
            f"{device['stream_count']:,} streams.",
            f"Make a few streams and reuse them. Or call {empty} when you are done with one.",
        )
    return (
        f"It keeps each freed block for reuse, and the sizes{origin} seldom fit them.",
        f"Call {empty} between steps. Or {_HOW_TO_POOL[library]}: "
        "devmem's pool gives back what it has outgrown.",
    )


def library_caches(device: Device, peak: int) -> Iterator[Finding]:
    """`peak` is the most that the program used at once."""
    library, largest = device["hooked_library"], device["largest_pool"]
    for block in device["kept_blocks"]:
        if block["owner"] == library and block["kept_bytes"] >= _LARGE:
            yield _kept_block(block, device)
    if hoards(device, peak):
        lines = [
            f"{library}'s pool held {format_bytes(largest)} on {device['id']}, though the program never used "
            f"more than {format_bytes(peak)} at once",
            *why_it_hoards(device, largest, peak),
        ]
        yield finding("library_cache", lines, device["pool_line"], largest - peak, device["id"])


def hoards(device: Device, peak: int) -> bool:
    return device["largest_pool"] >= max(2 * peak + _LARGE // 2, _LARGE)


def _kept_block(block: KeptBlock, device: Device) -> Finding:
    lines = [
        f"{format_bytes(block['own_bytes'])} from {describe(*block['line'])} keeps "
        f"{format_bytes(block['kept_bytes'])} in {block['owner']}'s pool on {device['id']}",
        "The pool cut it from a large block that it had cached, and can give back only whole blocks.",
        how_to_free_blocks(block["line"], how_to_empty(device)),
    ]
    return finding("library_cache", lines, block["line"], block["kept_bytes"], device["id"])


def how_to_free_blocks(line: Line, empty: str) -> str:
    return (
        f"Call {empty} before {describe(*line)}, or make the small arrays before the large ones. "
        "Or run with --pool, which keeps the two apart."
    )


def pinned(device: Device) -> Iterator[Finding]:
    for each in device["pinned"]:
        if each["most"] < _MUCH_PINNED:
            continue
        locked = f"{format_bytes(each['nbytes'])} was still locked at the end."
        lines = [
            f"{each['owner']} page-locked {format_bytes(each['most'])} of host memory "
            f"for {device['id']}, most of it at {describe(*each['line'])}"
        ]
        if each["owner"] == "CuPy":
            lines += [
                f"Its pinned pool rounds each size up to a power of two and keeps it. {locked} "
                "Uploads pass through that pool too.",
                "Call cupy.get_default_pinned_memory_pool().free_all_blocks(), or transfer smaller pieces.",
            ]
        else:
            lines += [
                f"The system cannot swap it out. {locked}",
                "Transfer in smaller pieces, and call devmem.trim() once the pinned buffers are closed.",
            ]
        yield finding("pinned", lines, each["line"], each["most"], device["id"])


def churn_note(device: Device, peak: int) -> str:
    """For arrays that PyOpenCL took from the driver and gave back, over and over."""
    if device["fresh_arrays"] < _CHURN_ARRAYS or device["fresh_bytes"] < max(
        _CHURN_BYTES, _CHURN_RATIO * peak
    ):
        return ""
    return (
        f"PyOpenCL asked the driver for {plural(device['fresh_arrays'], 'array')} on {device['id']}, "
        f"{format_bytes(device['fresh_bytes'])} in all. Run with --pool to reuse that memory."
    )

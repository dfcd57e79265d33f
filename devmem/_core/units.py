"""Sizes and counts as messages show them. It needs no NumPy."""

from __future__ import annotations

import functools

PREFIXES = "kmgtpe"


@functools.lru_cache(256)  # `report()` writes the same figures in each step of a healthy loop.
def format_bytes(nbytes: float, *, signed: bool = False) -> str:
    """Write a size in binary units, such as ``48.0 MiB``."""
    sign = "-" if nbytes < 0 else "+" if signed else ""
    value = abs(nbytes)
    if value < 1024:
        return f"{sign}{value:.0f} B"
    for prefix in PREFIXES.upper():
        value /= 1024
        if round(value, 1) < 1024 or prefix == "E":
            break
    return f"{sign}{value:.1f} {prefix}iB"


def format_rate(nbytes: float) -> str:
    """As `format_bytes`, for an average that may be less than one byte."""
    return format_bytes(nbytes) if nbytes >= 1 else f"{nbytes:.2g} B"


def format_duration(seconds: float) -> str:
    """Write a time in a unit that suits it, such as ``12 min``."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, such as ``12 buffers``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

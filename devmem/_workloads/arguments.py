"""Checks the counts that the workloads take."""

from __future__ import annotations

import operator
from typing import Any


def positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not the {type(value).__name__} {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return operator.index(value)

"""Keeps devmem's own errors from the watched program."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from ..._core.log import note_gap

if TYPE_CHECKING:
    from collections.abc import Callable

P = ParamSpec("P")
T = TypeVar("T")


def contained(work: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """If the function fails it gives None, and the report says that devmem could not do this `work`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                note_gap(f"devmem could not {work} ({type(error).__name__}: {first_line(error)})")
                return None

        return call

    return decorate


def first_line(error: BaseException) -> str:
    try:
        return str(error).partition("\n")[0][:300]
    except Exception:  # The class may be the program's.
        return ""

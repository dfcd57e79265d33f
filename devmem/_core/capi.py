"""Calls on the hot path that have a much cheaper form in CPython's C API, which `capi.pxd` gives them.

This module is never compiled: it is what those calls mean when devmem runs interpreted.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import ref

if TYPE_CHECKING:
    from collections.abc import Callable

T = TypeVar("T")

address = id
code_of = attrgetter("f_code")
offset_of = attrgetter("f_lasti")
parent_of = attrgetter("f_back")
value_of = ContextVar.get
weak = ref
is_finalizing = sys.is_finalizing
instance_of = object.__new__
# The frame `depth` above the caller's. Compiled functions have no frames, so there it is the top one.
frame_above: Callable[[int], Any] = sys._getframe


# Cython's class decorators, for where Cython is not installed.
def no_gc(cls: T) -> T:
    return cls


def freelist(size: int) -> Callable[[T], T]:
    return no_gc


cclass = no_gc_clear = no_gc

"""Stands in front of whichever allocator CuPy uses, so that CuPy never runs out while devmem only caches.

A `MemoryPool` needs nothing in front of it: see `out_of_memory.pyx`. Any other allocator gets a second try
after the caches were emptied. Tracking puts its own watcher in front of them all.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import cupy
from cupy.cuda import memory, runtime

from ..._core.heap import namespaces
from ..._core.ledger import ledger
from ..._core.pools.host_room import HostShortError
from ..._core.pools.spilling import give_way
from ..._core.pools.trimming import trim_pools
from ..._native.allocation import Allocator
from .. import pytorch
from ..patching import patch
from . import cupy_pools, graphs
from .driver import BesideCaptures
from .out_of_memory import Retrying, WhenCupyRunsOut

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

Allocate: TypeAlias = "Callable[[int], Any]"

_real_get, _real_set, _real_using = (
    cupy.cuda.get_allocator,
    cupy.cuda.set_allocator,
    cupy.cuda.using_allocator,
)
with _real_using(None):
    UNPOOLED = _real_get()  # What `set_allocator(None)` sets.
wrappers: list[type] = [Retrying]  # Their objects stand in front of another allocator, their `inner`.
_lock = threading.RLock()
_patches: ExitStack | None = None
_may_cache = False  # Whether devmem has opened a device.
_watch: Callable[[Allocate, Allocate], Allocate] | None = None


def _make_room() -> int:
    """Empty the caches that CuPy cannot use, spill what can be spilled, and return those bytes.

    CuPy does not say how much it needs, and asks only once more. So every idle buffer goes.
    """
    index = runtime.getDevice()
    if graphs.in_progress(index):
        return 0
    cupy_pools.forget_dropped()
    account = cupy_pools.account_of(index)
    before = account.reserved
    with suppress(HostShortError):
        give_way(account, account.capacity)
    trim_pools(ledger.pools(account))
    with BesideCaptures():
        return max(before - account.reserved, 0) + pytorch.empty_cache()


_when_cupy_runs_out = WhenCupyRunsOut(_make_room)


def share_the_cache() -> None:
    """Call it whenever devmem takes memory. That also catches a call of the real `set_allocator`."""
    global _may_cache
    with _lock:
        if not _may_cache:
            _may_cache = True
            gc.callbacks.append(_when_cupy_runs_out)
        _update()


def set_watcher(watch: Callable[[Allocate, Allocate], Allocate] | None) -> None:
    """`watch(allocator, allocate)` gives what stands for the program's allocator, and calls `allocate`."""
    global _watch
    with _lock:
        _watch = watch
        _update()


def _update() -> None:
    global _patches
    # CuPy shows and sets the process's allocator only while the thread has none of its own.
    own = memory._get_thread_local_allocator()
    try:
        memory._set_thread_local_allocator(None)
        if (wrapped := _wrap(current := _real_get())) is not current:
            _real_set(wrapped)
        own = None if own is None else _wrap(own)
    finally:
        memory._set_thread_local_allocator(own)
    if _patches is None:
        _patches = _patch_cupy()
    if _watch is None and not _may_cache:
        _patches.close()
        _patches = None


def _unwrap(allocator: Any) -> Allocate:
    found: Allocate = allocator.inner if type(allocator) in wrappers else allocator
    return found


def _wrap(allocator: Allocate) -> Allocate:
    allocate = allocator = _unwrap(allocator)
    pool = cupy_pools.note_pool(allocator)
    if _may_cache and not isinstance(pool, cupy.cuda.MemoryPool) and not isinstance(allocator, Allocator):
        allocate = Retrying(allocator, _make_room)
    return allocate if _watch is None else _watch(allocator, allocate)


def _patch_cupy() -> ExitStack:
    @functools.wraps(_real_get)
    def get_allocator() -> Allocate:
        return _unwrap(_real_get())

    @functools.wraps(_real_set)
    def set_allocator(allocator: Allocate | None = None) -> None:
        with _lock:
            _real_set(allocator)  # CuPy checks the call, and knows what None stands for.
            _real_set(_wrap(_real_get()))

    @functools.wraps(_real_using)
    @contextmanager
    def using_allocator(allocator: Allocate | None = None) -> Iterator[None]:
        with _real_using(allocator), _real_using(_wrap(_real_get())):
            yield

    undo = ExitStack()
    replacements = {
        id(_real_get): get_allocator,
        id(_real_set): set_allocator,
        id(_real_using): using_allocator,
    }
    # The program may have imported them by name. Calling the real one would take the watcher away.
    for module, names in namespaces():
        for name, value in dict(names).items() if module != __name__ else ():
            if id(value) in replacements:
                patch(undo, sys.modules[module], name, replacements[id(value)])
    return undo

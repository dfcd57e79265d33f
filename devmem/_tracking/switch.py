"""Turns tracking on and off. It hooks CuPy and PyOpenCL, now or as they are imported."""

from __future__ import annotations

import importlib
import sys
import threading
import warnings
from contextlib import ExitStack
from typing import Self

from .._core import loader
from .._core.import_hooks import AfterImport
from .._core.ledger import ledger
from .._core.log import note_gap
from .._native.allocation import external_allocations
from .opencl import c_api

_lock = threading.RLock()
_handles: set[Installation] = set()
_undo = ExitStack()
_hooked: set[str] = set()
_hooked_arrays: set[str] = set()


class Installation:
    """What `install()` returns. Tracking ends when every handle has closed, unless a check has begun."""

    def __init__(self, pool: bool) -> None:
        self._pool = pool

    def close(self) -> None:
        """Give up this handle. Closing twice does nothing."""
        with _lock:
            _handles.discard(self)
            ledger.pooling = any(each._pool for each in _handles)
            if not _handles:
                _hooked.clear()
                _hooked_arrays.clear()
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_for_the_checks = Installation(pool=False)


def install(*, pool: bool = False) -> Installation:
    """Track what CuPy, PyOpenCL and C libraries that use OpenCL allocate by themselves, from now on.

    The checks, such as `report()`, do this by themselves. Call it to start earlier, so that more memory has
    its line: what exists already counts as "before tracking began". That memory stays its allocator's, and
    shows as `external_bytes` and in `sites`. Warns with `RuntimeWarning` if a hook does not fire.
    With `pool`, arrays that have no allocator of their own come from devmem's current pool instead.
    Returns a handle whose `close()`, or ``with`` block, undoes all of it, unless a check needs the tracking.
    """
    return _open(Installation(bool(pool)))


def keep_tracking() -> None:
    """Track for the rest of the process."""
    if _for_the_checks not in _handles and not ledger.forked and not sys.is_finalizing():
        _open(_for_the_checks)


def _open(handle: Installation) -> Installation:
    with _lock:
        if not _handles:
            backends = {library: name for name, library in loader.LIBRARIES.items()}
            _undo.callback(_stop, AfterImport(backends, lambda library: _hook(backends[library])))
            c_api.track(_undo)
        _handles.add(handle)
        ledger.pooling = any(each._pool for each in _handles)
    update_hooks()
    return handle


def update_hooks() -> None:
    """Call it after turning the sanitizer on, which needs one hook more."""
    for name in loader.imported():
        _hook(name)


def _stop(finder: AfterImport) -> None:
    finder.close()
    for allocation in external_allocations(ledger):
        allocation.stop_tracking()


def _hook(name: str) -> None:
    unseen = []
    try:
        hooks = importlib.import_module(f"{__package__}.{name}.hooks")
        with _lock:
            if _handles and name not in _hooked:
                _hooked.add(name)
                unseen = hooks.hook(_undo)
            if (
                _handles
                and name not in _hooked_arrays
                and (ledger.pooling or ledger.sanitizer or ledger.observer)
            ):
                _hooked_arrays.add(name)
                hooks.hook_arrays(_undo)
    except Exception as error:  # A version that we do not know must not stop the program under test.
        unseen = [f"{loader.LIBRARIES[name]} ({type(error).__name__}: {error})"]
    if unseen:
        note_gap(f"devmem could not track {'; '.join(unseen)}")
        warnings.warn(f"devmem cannot track {'; '.join(unseen)}.", RuntimeWarning, stacklevel=5)

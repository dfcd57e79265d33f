"""Hooks CuPy and PyOpenCL, now or as they are imported, for as long as any handle is open."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
import warnings
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Self

from . import _backends
from ._core.ledger import ledger

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_lock = threading.RLock()
_handles: set[Installation] = set()
_undo = ExitStack()
_hooked: set[str] = set()


class Installation:
    """What `install()` returns. Tracking ends when every handle has closed."""

    def close(self) -> None:
        """Give up this handle. Closing twice does nothing."""
        with _lock:
            _handles.discard(self)
            if not _handles:
                _hooked.clear()
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def install() -> Installation:
    """Also track what CuPy and PyOpenCL code allocates by itself, without changing how.

    That memory stays its allocator's, and shows as `external_bytes` and in `sites`. A library that is not
    imported yet is hooked when it is. Warns with `RuntimeWarning` if a hook does not fire.
    Returns a handle whose `close()`, or ``with`` block, undoes all of it.
    """
    handle = Installation()
    with _lock:
        if not _handles:
            finder = _Finder()
            sys.meta_path.insert(0, finder)
            _undo.callback(_stop, finder)
        _handles.add(handle)
    for name in _backends.imported():
        _hook(name)
    return handle


def _stop(finder: _Finder) -> None:
    with suppress(ValueError):
        sys.meta_path.remove(finder)
    for sighting in list(ledger.sightings):
        sighting.end()


def _hook(name: str) -> None:
    try:
        hooks = importlib.import_module(f"{_backends.__name__}.{name}.hooks")
        with _lock:
            if name in _hooked or not _handles:
                return
            _hooked.add(name)
            unseen = hooks.hook(_undo)
    except Exception as error:  # A version that we do not know must not stop the program under test.
        unseen = [f"{_backends.LIBRARIES[name]} ({type(error).__name__}: {error})"]
    if unseen:
        warnings.warn(f"devmem.install() cannot track {'; '.join(unseen)}.", RuntimeWarning, stacklevel=3)


class _Finder:
    """Finds nothing itself. It lends a library's own loader a step to run after the import."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, library: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if library not in _backends.LIBRARIES.values() or library in self._searching:
            return None
        self._searching.add(library)
        try:
            spec = importlib.util.find_spec(library)
        finally:
            self._searching.discard(library)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _hook(next(name for name, library in _backends.LIBRARIES.items() if library == module.__name__))

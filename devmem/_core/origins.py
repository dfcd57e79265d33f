"""Says whose code a file is, so that reports name the user's line and not one inside a library."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from .._native.sites import Origin

if TYPE_CHECKING:
    from .._native.sites import CallSite, SiteFinder

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GPU_LIBRARIES = ("cupy", "cupyx", "pyopencl")
_GENERATED = ("<frozen ", "<pyopencl ", "<generated")  # Python's own modules, and PyOpenCL's launchers.
_INSTALLED = re.compile(r"[\\/](?:(?:site|dist)-packages|[^\\/]+\.(?:egg|whl))[\\/]")
_WAITING = re.compile(r"[\\/](?:(?:threading|queue|selectors|connection)|futures[\\/]\w+)\.py$")
_FIRST_NAME = re.compile(r"^[^\s/\\,]+", re.MULTILINE)


def origin_of(file: str) -> Origin:
    if file.startswith(PACKAGE):
        return Origin.DEVMEM
    # Only a traceback has the lines of a compiled module, and with no folder to say whose they are.
    if file.startswith(_gpu_library_folders()) or file.endswith((".pyx", ".pxi")):
        return Origin.PLUMBING
    if _INSTALLED.search(file):
        return Origin.LIBRARY
    if file.startswith(_standard_folders()):
        return Origin.PLUMBING
    with suppress(OSError):  # The working directory was deleted.
        if _was_installed(file):
            return Origin.LIBRARY
    return Origin.USER


def without_installation(path: str) -> str:
    """The part of an installed file's path that says which package it is of."""
    return _INSTALLED.split(path)[-1]


def is_users_file(file: str) -> bool:
    """Whether a file is outside devmem, the standard library and installed packages."""
    return origin_of(file) is Origin.USER


def is_waiting(innermost: CallSite) -> bool:
    """Whether a thread with this innermost call is waiting for another."""
    return innermost.origin != Origin.USER and bool(_WAITING.search(innermost.key[0]))


def waiting_calls(sites: SiteFinder, is_native: bool) -> list[CallSite]:
    """The main thread's, if that is waiting or is inside a library while another thread works.

    A wait inside a C library leaves no trace among Python's frames, so with `is_native` any line counts.
    """
    main = threading.main_thread().ident or 0
    if main == threading.get_ident() and not is_native:
        return []
    calls = sites.threads(main).get(main, [])
    if is_native or not calls:
        return calls
    innermost = calls[0]
    return calls if innermost.origin == Origin.LIBRARY or is_waiting(innermost) else []


def _gpu_library_folders() -> tuple[str, ...]:
    modules = [module for name in _GPU_LIBRARIES if (module := sys.modules.get(name)) is not None]
    # CuPy loads cupyx lazily, and reading an attribute in the usual way would load it here and now.
    paths = [object.__getattribute__(module, "__dict__").get("__path__", ()) for module in modules]
    return tuple([folder + os.sep for path in paths for folder in path])


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    import sysconfig  # Here, as it is slow to import.

    return (*_GENERATED, *[sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")])


@functools.lru_cache(4096)
def _was_installed(file: str) -> bool:
    """Whether an installer put the file where it is, as ``pip install --target`` does in any folder."""
    # The cache has each folder that Python has imported from, also after it has left `sys.path`.
    entries = [*sys.path, *sys.path_importer_cache]
    searched = {os.path.abspath(each) for each in entries if isinstance(each, str)}
    path = os.path.abspath(file)
    while (folder := os.path.dirname(path)) != path:
        if folder in searched and os.path.basename(path).removesuffix(".py") in _installed_names(folder):
            return True
        path = folder
    return False


@functools.lru_cache(1024)
def _installed_names(folder: str) -> frozenset[str]:
    """The top-level packages and modules that the installers' records in a folder list.

    An editable install lists none of its sources, so a project that the user works on stays the user's.
    """
    from pathlib import Path  # Here, as it is slow to import.

    names: set[str] = set()
    with suppress(OSError):
        for entry in os.listdir(folder):
            record = Path(folder, entry)
            # Building a project leaves an .egg-info among its sources, but without this list.
            is_installed_egg = entry.endswith(".egg-info") and (record / "installed-files.txt").exists()
            if entry.endswith(".dist-info") or is_installed_egg:
                for listing in ("RECORD", "top_level.txt"):
                    with suppress(OSError):
                        names.update(_FIRST_NAME.findall((record / listing).read_text("utf-8", "replace")))
    return frozenset(name.removesuffix(".py") for name in names)

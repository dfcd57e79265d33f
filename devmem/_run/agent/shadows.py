"""Lets devmem import the standard library beside a program that has its own ``queue.py`` or ``random.py``."""

import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType


class Shadows:
    """Inside its ``with`` block, the program's modules that are named like standard ones are out of sight.

    Afterwards they are back, and the standard ones are forgotten, so that the program's own imports win.
    """

    def __init__(self) -> None:
        # Python has not yet put the script's folder on the path. A child of multiprocessing gets it too.
        script = sys.argv[0] if sys.argv else ""
        own = "." if script in ("", "-", "-c", "-m") else script
        if not os.path.isdir(own) and not own.endswith((".pyz", ".zip")):
            own = os.path.dirname(os.path.realpath(own))
        self._folders = {os.path.abspath(own), os.environ.get("DEVMEM_RUN_SCRIPT_FOLDER", "")} - {""}
        self._names = {
            name
            for folder in self._folders
            for name in (*sys.stdlib_module_names, "psutil")
            if (spec := PathFinder.find_spec(name, [folder])) is not None and spec.loader is not None
        } - sys.modules.keys()
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._names and self._depth == 1:
            self._path, self._theirs = list(sys.path), self._take_modules()
            sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) not in self._folders]

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._names and self._depth == 0:
            self._take_modules()
            sys.modules.update(self._theirs)
            sys.path[:] = self._path

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names}

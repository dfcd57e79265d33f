"""Runs a script or module in this process as ``python`` would, leaving its globals alive."""

from __future__ import annotations

import atexit
import builtins
import importlib.util
import os
import runpy
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

_ours: list[types.ModuleType] = []


class UsageError(Exception):
    """A mistake on the command line, found before the program starts."""


class Program:
    def __init__(self, arguments: list[str], is_module: bool) -> None:
        name = arguments[0]
        self._module = name if is_module else None
        self._path = os.path.abspath(os.path.expanduser(name))
        self._source = b""
        folder = os.getcwd()
        if not is_module:
            if os.path.isfile(os.path.join(self._path, "__main__.py")):
                self._path = os.path.join(self._path, "__main__.py")
            try:
                self._source = Path(self._path).read_bytes()
            except OSError as error:
                raise UsageError(f"cannot read the script {name!r}: {error.strerror}.") from error
            folder = os.path.dirname(os.path.realpath(self._path))
        if not sys.flags.safe_path:
            sys.path[0] = folder
        sys.argv[:] = arguments
        if is_module:
            self._find_module(name)

    def _find_module(self, name: str) -> None:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot find the module {name!r}: {error}.") from error
        if spec is None:
            raise UsageError(f"cannot find the module {name!r}.")
        self._path = spec.origin or ""

    def is_file(self, path: Path) -> bool:
        return path.exists() and os.path.exists(self._path) and path.samefile(self._path)

    def run(self) -> BaseException | None:
        """Run it to the end of its threads and exit handlers. Return what ended it, printed already."""
        main = types.ModuleType("__main__")
        main.__dict__["__builtins__"] = builtins
        _ours.append(sys.modules["__main__"])
        sys.modules["__main__"] = main
        ending = None
        try:
            if self._module is not None:
                runpy._run_module_as_main(self._module)  # type: ignore[attr-defined]
            else:
                main.__file__, main.__loader__ = self._path, SourceFileLoader("__main__", self._path)
                exec(compile(self._source, self._path, "exec", dont_inherit=True), main.__dict__)
        except BaseException as error:
            ending = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
            # As the interpreter does. It also gives the failed frames' variables a name to be found by.
            sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
            if not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
        try:
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as error:
            ending = error
        atexit._run_exitfuncs()
        return ending

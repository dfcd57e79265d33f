"""Gives the CUDA stand-in to any Python process that has this folder on PYTHONPATH and imports CuPy.

Importing a CUDA build of PyTorch does so too.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader


class _Loader(SourceFileLoader):
    # Loading here, not in the finder, spares a process that only asks whether CuPy is installed.
    def create_module(self, spec: ModuleSpec) -> None:
        from tests import standin

        standin.load()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("cupy", "torch"):
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin is None:
            return None
        if name == "torch" and not os.path.exists(f"{os.path.dirname(spec.origin)}/lib/libc10_cuda.so"):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


_REPOSITORY = os.path.realpath(os.path.join(os.path.dirname(__file__), "..", "..", ".."))
sys.path.append(_REPOSITORY)
sys.meta_path.insert(0, _Finder)

"""Finds a program's objects by their class, and its modules' variables."""

from __future__ import annotations

import gc
import sys
from typing import Any


def instances(*kinds: type) -> list[Any]:
    """The objects of these classes, roughly oldest first. It looks through the whole heap."""
    found = []
    for generation in (2, 1, 0):
        objects = gc.get_objects(generation)
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        found += [each for each in objects if type(each) in wanted] if wanted else []
    return found


def namespaces() -> list[tuple[str, dict[str, Any]]]:
    """Each module's name and variables, the script's first."""
    # Read from the base class, since a lazy module would import itself on any attribute access.
    return [
        (name, object.__getattribute__(module, "__dict__"))
        for name, module in sorted(dict(sys.modules).items(), key=lambda item: item[0] != "__main__")
        if issubclass(type(module), type(sys))
    ]

"""Finds a program's objects by their class."""

from __future__ import annotations

import gc
from typing import Any


def instances(*kinds: type) -> list[Any]:
    """The objects of these classes, roughly oldest first. It looks through the whole heap."""
    found = []
    for generation in (2, 1, 0):
        objects = gc.get_objects(generation)
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        found += [each for each in objects if type(each) in wanted] if wanted else []
    return found

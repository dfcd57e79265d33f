from collections.abc import Callable

from typing_extensions import disjoint_base

@disjoint_base
class WhenStarved:
    def __init__(self, relieve: Callable[[], object]) -> None: ...
    def __call__(self, phase: str, info: dict[str, int]) -> None: ...

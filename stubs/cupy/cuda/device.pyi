from typing import Self

from typing_extensions import disjoint_base

@disjoint_base
class Device:
    id: int
    def __init__(self, device: int | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

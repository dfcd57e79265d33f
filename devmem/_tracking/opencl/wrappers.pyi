from collections.abc import Callable
from typing import Any

from ..._core.pools.policy import DevicePool

def pooled_buffer(pool: DevicePool, queue: Any, nbytes: int, flags: int) -> Any: ...
def array_constructor(original: Callable[..., None], hooks: object) -> Callable[..., None]: ...
def pool_method(
    original: Callable[..., Any], hooks: object, accounts: dict[int, Any]
) -> Callable[..., Any]: ...

from collections.abc import Callable

from pyopencl.tools import MemoryPool

from ..._core.ledger import Account

def pool_hook(
    original: Callable[..., object],
    general_hook: Callable[..., object],
    tracker: object,
    known_pools: dict[int, tuple[MemoryPool, Account]],
    tag: str,
) -> Callable[..., object]: ...

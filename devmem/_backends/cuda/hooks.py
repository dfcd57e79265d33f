"""For `install()`: sees CuPy's allocations by standing in front of whichever allocator it uses."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import cupy

from ..._core.ledger import Account, ledger
from ..patching import patch
from .device import describe, meter
from .pointer import Watcher

if TYPE_CHECKING:
    from collections.abc import Iterator
    from contextlib import ExitStack


class _Accounts(dict[int, Account]):
    """Made on first use, so that hooking starts no driver."""

    __slots__ = ("active",)
    active: bool

    def __missing__(self, index: int) -> Account:
        info = describe(index)
        return self.setdefault(index, ledger.account(info.id, info.total_bytes, meter(index)))


def hook(undo: ExitStack) -> list[str]:
    """Hook CuPy, and return what the hooks fail to see."""
    accounts = _Accounts()
    accounts.active = True
    undo.callback(setattr, accounts, "active", False)
    real_get, real_set, real_using = (
        cupy.cuda.get_allocator,
        cupy.cuda.set_allocator,
        cupy.cuda.using_allocator,
    )

    @functools.wraps(real_get)
    def get_allocator() -> Any:
        allocator = real_get()
        return allocator.inner if isinstance(allocator, Watcher) else allocator

    @functools.wraps(real_set)
    def set_allocator(allocator: Any = None) -> None:
        real_set(allocator)  # CuPy checks the call, and knows what None stands for.
        if accounts.active:
            real_set(Watcher(real_get(), accounts))

    @functools.wraps(real_using)
    @contextmanager
    def using_allocator(allocator: Any = None) -> Iterator[None]:
        with real_using(allocator), real_using(Watcher(real_get(), accounts)):
            yield

    try:
        set_allocator(get_allocator())
    except ValueError:
        return ["CuPy's arrays, as install() was called inside cupy.cuda.using_allocator()"]
    undo.callback(lambda: real_set(get_allocator()))
    for module in (cupy.cuda, cupy.cuda.memory):
        patch(undo, module, "get_allocator", get_allocator)
        patch(undo, module, "set_allocator", set_allocator)
    patch(undo, cupy.cuda, "using_allocator", using_allocator)
    return [] if isinstance(real_get(), Watcher) else ["CuPy's arrays"]

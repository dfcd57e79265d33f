"""For `install()`: sees the buffers, images, SVM and contexts that PyOpenCL makes for other code."""

from __future__ import annotations

import functools
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ..._core.lease import new_token
from ..._core.ledger import Sighting, ledger
from ..patching import patch
from .listing import all_devices, describe, meter
from .proxy import class_proxy

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack

    from ..._core.ledger import Account

# These objects take attributes but no weak references, so a token in an attribute shows when they die.
_TOKEN = "_devmem_seen"
_native: Any = cl._cl


class _Tracker:
    def __init__(self) -> None:
        self.active = True
        self.calls = 0
        self._accounts: dict[int, Account] = {}
        self._latest: Account | None = None

    def _account(self, context: Any) -> Account:
        """SVM allocators do not tell their context, so theirs is taken to be the last one seen."""
        if context is None:
            self._latest = self._latest or self._of_device(all_devices()[0])
            return self._latest
        account = self._latest = self._accounts.get(context.int_ptr)
        if account is None:
            if len(self._accounts) > 64:
                self._accounts.clear()
            account = self._latest = self._accounts[context.int_ptr] = self._of_device(context.devices[0])
        return account

    def _of_device(self, device: cl.Device) -> Account:
        info = describe(device)
        return ledger.account(info.id, info.total_bytes, meter(device))

    def memory(self, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A constructor has run."""
        if (parent := kwargs.get("buffer")) is not None:  # An image over a buffer's memory.
            _share(parent, made)
        elif _TOKEN not in made.__dict__:
            self._sight(made, made.size, args[0] if args else kwargs.get("context"))

    def allocated(self, allocator: Any, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if made is not None:  # As requested, not as a pool rounds it.
            context = getattr(made, "context", None) if len(all_devices()) > 1 else None
            self._sight(made, int(args[0]) if args else made.size, context)

    def _sight(self, made: Any, size: int, context: Any) -> None:
        if size and self.active:
            token = made.__dict__[_TOKEN] = new_token()
            Sighting(self._account(context), size, token)

    def context(self, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.active and _TOKEN not in made.__dict__:
            key = made.__dict__[_TOKEN] = object()
            self._accounts.pop(made.int_ptr, None)  # The driver reuses addresses.
            account = self._account(made)
            account.count_context()
            account.seen_contexts[key] = made.int_ptr
            weakref.finalize(made, account.seen_contexts.pop, key, None).atexit = False

    def stop(self) -> None:
        self.active = False
        for account in list(ledger.accounts.values()):
            account.seen_contexts.clear()


def _share(parent: Any, child: Any) -> None:
    """A sub-buffer keeps its parent's memory, also when the parent's Python object has gone."""
    if _TOKEN in parent.__dict__:
        child.__dict__[_TOKEN] = parent.__dict__[_TOKEN]


def hook(undo: ExitStack) -> list[str]:
    """Hook PyOpenCL, and return what the hooks fail to see."""
    tracker = _Tracker()
    undo.callback(tracker.stop)

    def after(class_name: str, method: str, then: Callable[[Any, Any, Any, Any], object]) -> None:
        owner = getattr(_native, class_name, None)
        if owner is None:  # SVM needs OpenCL 2.
            return
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            tracker.calls += 1
            result = original(self, *args, **kwargs)
            then(self, result, args, kwargs)
            return result

        patch(undo, owner, method, wrapper)

    def constructor(class_name: str, seen: Callable[[Any, Any, Any], None]) -> None:
        # Calling the class itself goes straight to C++, so only subclasses reach a patched __init__.
        after(class_name, "__init__", lambda self, _, args, kwargs: seen(self, args, kwargs))
        if hasattr(cl, class_name):

            def construct(*args: Any, **kwargs: Any) -> Any:
                tracker.calls += 1
                made = real(*args, **kwargs)
                seen(made, args, kwargs)
                return made

            real = getattr(_native, class_name)
            patch(undo, cl, class_name, class_proxy(real, construct))

    constructor("Buffer", tracker.memory)
    constructor("SVMAllocation", tracker.memory)
    constructor("Context", tracker.context)
    after("Image", "__init__", lambda self, _, args, kwargs: tracker.memory(self, args, kwargs))
    for name in ("AllocatorBase", "MemoryPool", "SVMAllocator", "SVMPool"):
        after(name, "__call__", tracker.allocated)
    after("MemoryPool", "allocate", tracker.allocated)
    for method in ("get_sub_region", "__getitem__"):
        after("Buffer", method, lambda self, made, *_: _share(self, made))
    for name in ("MemoryObject", "PooledBuffer", "SVMAllocation", "PooledSVM"):
        for method in ("release", "enqueue_release") if "SVM" in name else ("release",):
            after(name, method, lambda self, *_: self.__dict__.pop(_TOKEN, None))
    return _silent_hooks(tracker)


def _silent_hooks(tracker: _Tracker) -> list[str]:
    """Make calls that lack their arguments, and so pass our hooks but never reach a driver."""
    library: Any = cl
    probes = {
        "pyopencl.Buffer": library.Buffer,
        "pyopencl.Image": library.Image,
        "PyOpenCL's allocators": _native.ImmediateAllocator.__new__(_native.ImmediateAllocator),
        "PyOpenCL's pools": _native.MemoryPool.__new__(_native.MemoryPool),
    }
    silent = []
    for name, probe in probes.items():
        before = tracker.calls
        with suppress(TypeError):
            probe()
        if tracker.calls == before:
            silent.append(name)
    return silent

"""For `install()`: sees the buffers, images, SVM and contexts that PyOpenCL makes for other code."""

from __future__ import annotations

import functools
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ..._core import cap
from ..._core.ledger import ledger
from ..._native.allocation import track_external
from ..patching import patch
from . import images, pools
from .device import FULL, AllocatorOutOfMemoryError
from .diversion import ARRAY_CONSTRUCTOR, Diversion
from .listing import all_devices, describe, meter
from .pool_hook import pool_hook
from .proxy import class_proxy

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack
    from types import FrameType

    from ..._core.ledger import Account

# These objects take attributes but no weak references, so a keepalive in an attribute shows when they die.
_SEEN = "_devmem_seen"
_native: Any = cl._cl
_POOLS = tuple(getattr(_native, name) for name in ("MemoryPool", "SVMPool") if hasattr(_native, name))


class _Tracker:
    def __init__(self, undo: ExitStack) -> None:
        self.active = True
        self.diversion = Diversion(undo)
        self.calls = 0
        self._accounts: dict[int, Account] = {}
        self.latest: Account | None = None

    def _account(self, context: Any) -> Account:
        """SVM allocators do not tell their context, so theirs is taken to be the last one seen."""
        if context is None:
            self.latest = self.latest or self._of_device(all_devices()[0])
            return self.latest
        account = self.latest = self._accounts.get(context.int_ptr)
        if account is None:
            if len(self._accounts) > 64:
                self._accounts.clear()
            account = self.latest = self._accounts[context.int_ptr] = self._of_device(context.devices[0])
        return account

    def _of_device(self, device: cl.Device) -> Account:
        return ledger.account(describe(device), meter(device))

    def memory(self, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A constructor has run."""
        if (parent := images.buffer_under(args, kwargs)) is not None:
            _share(parent, made)
        elif _SEEN not in made.__dict__:
            self._track(made, made.size, args[0] if args else kwargs.get("context"))

    def buffer(self, *args: Any, **kwargs: Any) -> Any:
        """Stands for the constructor of `Buffer`."""
        self.calls += 1
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code is ARRAY_CONSTRUCTOR and len(args) == 3 and not kwargs:
            return self._array_buffer(args[0], args[1], args[2], caller)
        made = self.attempt(_native.Buffer, args, kwargs)
        if ledger.sanitizer is not None and self.active and (twin := self._twin(made, caller)) is not made:
            return twin
        self.memory(made, args, kwargs)
        return made

    def _array_buffer(self, context: Any, flags: int, nbytes: int, constructor: FrameType) -> Any:
        """For an array with no allocator. Every temporary comes here, so it makes as few calls as it can."""
        if (ledger.pooling or ledger.sanitizer is not None) and self.active:
            return self.diversion.array_memory(context, nbytes, constructor)
        try:
            made = _native.Buffer(context, flags, nbytes)
        except cl.Error as error:
            self.failed(error, (context, flags, nbytes), {})
            raise
        if _SEEN not in made.__dict__:  # An older PyOpenCL has run the hook on `__init__` already.
            self._track(made, made.size, context)
        if (account := self.latest) is not None:
            account.fresh_arrays += 1
            account.fresh_array_bytes += nbytes
        return made

    def attempt(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return call(*args, **kwargs)
        except cl.Error as error:
            self.failed(error, args, kwargs)
            raise

    def _twin(self, made: Any, caller: FrameType | None) -> Any:
        made.__dict__.pop(_SEEN, None)  # An older PyOpenCL has run the hook on `__init__` too.
        return self.diversion.guarded_twin(made, caller, made.size)

    def allocator_hook(self, original: Callable[..., Any], *, is_pool: bool) -> Callable[..., Any]:
        """Stands for the method of an allocator or a pool that gives out memory."""

        @functools.wraps(original)
        def allocate(allocator: Any, *args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            try:
                made = original(allocator, *args, **kwargs)
            except cl.Error as error:
                self.failed(error, args, kwargs)
                raise
            if made is None or not self.active:
                return made
            nbytes = int(args[0]) if args else made.size  # As requested, not as a pool rounds it.
            if ledger.sanitizer is not None:
                twin = self.diversion.guarded_twin(made, sys._getframe().f_back, nbytes)
                if twin is not made:
                    return twin
            context = getattr(made, "context", None) if len(all_devices()) > 1 else None
            account = self._track(made, nbytes, context)
            if is_pool and account is not None:
                pools.note(allocator, account)
                if ledger.cap_for is not None:
                    pools.keep_under_cap(allocator, account)
            return made

        return allocate

    def failed(self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A constructor or an allocator has raised. Their first argument is the context or the size."""
        code = getattr(error, "code", None)
        context = kwargs.get("context", args[0] if args else None)
        if isinstance(context, _native.Context):
            size = kwargs.get(
                "size", args[2] if len(args) > 2 else getattr(kwargs.get("hostbuf"), "nbytes", 0)
            )
        else:
            context, size = None, context
        is_full = code in (*FULL, cl.status_code.INVALID_BUFFER_SIZE)
        # devmem's own refusals are noted where they are raised.
        is_full &= not isinstance(error, AllocatorOutOfMemoryError)
        if is_full and self.active and hasattr(size, "__index__") and size > 0:
            ledger.note_failure(self._account(context), int(size))

    def _track(self, made: Any, size: int, context: Any) -> Account | None:
        """Count `made` for as long as it lives, and return the account that it is in."""
        if not (size and self.active):
            return None
        account = self._account(context)
        if ledger.cap_for is not None:
            cap.admit(account, size, AllocatorOutOfMemoryError)
        made.__dict__[_SEEN] = track_external(account, size)
        return account

    def context(self, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.active and _SEEN not in made.__dict__:
            key = made.__dict__[_SEEN] = object()
            self._accounts.pop(made.int_ptr, None)  # The driver reuses addresses.
            account = self._account(made)
            account.count_context()
            account.seen_contexts[key] = made.int_ptr
            weakref.finalize(made, account.seen_contexts.pop, key, None).atexit = False

    def stop(self) -> None:
        self.active = False
        pools.forget_all()
        for account in list(ledger.accounts.values()):
            account.seen_contexts.clear()


def _share(parent: Any, child: Any) -> None:
    """A sub-buffer keeps its parent's memory, also when the parent's Python object has gone."""
    if _SEEN in parent.__dict__:
        child.__dict__[_SEEN] = parent.__dict__[_SEEN]


def hook(undo: ExitStack) -> list[str]:
    """Hook PyOpenCL, and return what the hooks fail to see."""
    tracker = _Tracker(undo)
    undo.callback(tracker.stop)

    def after(class_name: str, method: str, then: Callable[[Any, Any, Any, Any], object]) -> None:
        """Call `then(self, result, args, kwargs)` after a method."""
        owner = getattr(_native, class_name, None)
        if owner is None:  # SVM needs OpenCL 2.
            return
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            tracker.calls += 1
            try:
                result = original(self, *args, **kwargs)
            except cl.Error as error:
                tracker.failed(error, args, kwargs)
                raise
            then(self, result, args, kwargs)
            return result

        patch(undo, owner, method, wrapper)

    def allocator(class_name: str, method: str) -> None:
        if (owner := getattr(_native, class_name, None)) is not None:
            original = getattr(owner, method)
            wrapper = tracker.allocator_hook(original, is_pool=owner in _POOLS)
            if owner is _native.MemoryPool:
                wrapper = functools.wraps(original)(pool_hook(original, wrapper, tracker, pools.known, _SEEN))
            patch(undo, owner, method, wrapper)

    def constructor(class_name: str, seen: Callable[[Any, Any, Any], None]) -> None:
        # Calling the class itself goes straight to C++, so only subclasses reach a patched __init__.
        after(class_name, "__init__", lambda self, _, args, kwargs: seen(self, args, kwargs))
        if hasattr(cl, class_name):
            real = getattr(_native, class_name)

            def construct(*args: Any, **kwargs: Any) -> Any:
                tracker.calls += 1
                made = tracker.attempt(real, args, kwargs)
                seen(made, args, kwargs)
                return made

            proxy = class_proxy(real, tracker.buffer if real is _native.Buffer else construct)
            patch(undo, cl, class_name, proxy)

    constructor("Buffer", tracker.memory)
    constructor("SVMAllocation", tracker.memory)
    constructor("Context", tracker.context)
    images.hook(undo)
    after("Image", "__init__", lambda self, _, args, kwargs: tracker.memory(self, args, kwargs))
    for name in ("AllocatorBase", "MemoryPool", "SVMAllocator", "SVMPool"):
        allocator(name, "__call__")
    allocator("MemoryPool", "allocate")
    for method in ("get_sub_region", "__getitem__"):
        after("Buffer", method, lambda self, made, *_: _share(self, made))
    for name in ("MemoryObject", "PooledBuffer", "SVMAllocation", "PooledSVM"):
        for method in ("release", "enqueue_release") if "SVM" in name else ("release",):
            after(name, method, lambda self, *_: self.__dict__.pop(_SEEN, None))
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

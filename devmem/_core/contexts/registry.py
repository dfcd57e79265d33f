"""Picks a back end, keeps one context per device, and finds the pool that `devmem.alloc` takes from."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from ..._native.current import Routes
from .. import loader
from ..backend import DeviceInfo
from ..errors import NoDeviceError
from ..ledger import ledger
from ..ordering import releases
from ..pools import leaks
from ..pools.trimming import trim_pools
from ..sanitizer.switch import sanitize_setting
from .context import Context, entered

if TYPE_CHECKING:
    from collections.abc import Hashable

    from ..pools.policy import DevicePool
    from .context import Entry, PublicPool

_NAME = re.compile(rf"({'|'.join(loader.LIBRARIES)})(?:\s*:\s*(\d{{1,9}}))?")


def parse_device(text: str, what: str) -> tuple[str, int | None]:
    """The back end and the device number in the setting called `what`."""
    match = _NAME.fullmatch(text.strip().strip("'\"").strip().lower())
    if match is None:
        raise NoDeviceError(f"{what}={text!r} names no device. Use 'cuda', 'cuda:1', 'opencl' or 'opencl:1'.")
    return match[1], None if match[2] is None else int(match[2])


class Registry:
    def __init__(self, public_pool: PublicPool) -> None:
        self.public_pool = public_pool
        self.routes = Routes(entered, self._search_pool)
        self.opened_count = 0
        self._contexts: dict[tuple[str, Hashable], Context] = {}
        self._opening = threading.RLock()
        self._default_name: str | None = None
        self._may_have_moved = False  # Whether the program has made a context since the default was chosen.
        self._left_behind: list[Context] = []  # Former defaults, which close once their memory has gone.
        loader.on_new_context.append(self._note_new_context)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def context(self, device: Any = None) -> Context:
        ledger.check_fork()
        if isinstance(device, Context):
            return device
        if isinstance(device, DeviceInfo):
            device = device.id
        if isinstance(device, str):
            return self._by_name(*parse_device(device, "device"))
        if device is not None:
            return self._adopt(device)
        if stack := entered.get():
            current: Context = stack[-1].pool.owner
            return self.context(stack[-1].origin) if current.closed else current
        return self._default()

    def open_contexts(self) -> list[Context]:
        return list(dict.fromkeys(list(self._contexts.values())))

    def forget(self, closed: Context) -> None:
        self.routes.clear()
        for key, each in dict(self._contexts).items():
            if each is closed:
                self._contexts.pop(key, None)

    def forget_default(self) -> None:
        """Choose the default device afresh when it is next needed."""
        self._default_name = None

    def _default(self) -> Context:
        if (name := self._default_name) is not None:
            if self._may_have_moved:
                self._follow_the_program(self.context(name))
            return self.context(name)
        self._may_have_moved = False
        chosen = _chosen_by_environment() or _used_by_the_program() or _first_working_backend()
        found = self.context(chosen)
        # On CUDA the default follows CuPy's current device, so only the back end is remembered.
        self._default_name = chosen if found.backend == "cuda" else found.device.id
        return found

    def _note_new_context(self) -> None:
        self._may_have_moved = True
        self.routes.clear()

    def _follow_the_program(self, old: Context) -> None:
        """Many programs make a context and a queue in each call of a function. The default moves with them.

        It stays if the program has asked for it, and so may have built kernels for it.
        """
        with self._opening:
            backend, may_move = loader.load(old.backend), self._may_have_moved and not old._was_asked_for
            queue = backend.moved_to(old._device) if may_move and old._device.adopted else None
            if queue is not None:
                new = self._serving(queue) or self._get(old.backend, backend.key_of(queue), queue)
                for key, each in dict(self._contexts).items():
                    if each is old and not isinstance(key[1], tuple):  # It is a name or a number.
                        self._contexts[key] = new
                former = [each for each in [*self._left_behind, old] if each is not new]
                self._left_behind = [each for each in former if not each._close_if_unused()]
            self._may_have_moved = False

    def _by_name(self, name: str, index: int | None) -> Context:
        if index is None and not any(key[0] == name for key in list(self._contexts)):
            loader.list_devices(name)
        key = loader.load(name).default_key() if index is None else index
        if (found := self._find(name, key)) is not None:
            return found
        with self._opening:
            found = self._find(name, key) or self._choose(name, cast("int | None", key))
            self._contexts[name, key] = found
            return found

    def _choose(self, name: str, index: int | None) -> Context:
        """The context for a device: the program's own if it has exactly one there, or else a new one."""
        loader.check_device(name, index)
        backend = loader.load(name)
        index, native = backend.choose(index)
        if (found := self._find(name, index)) is not None:
            return found
        if native is None:
            found = self._open(name, index, None)
        else:
            found = self._serving(native) or self._get(name, backend.key_of(native), native)
        self._contexts[name, index] = found
        return found

    def _serving(self, queue: Any) -> Context | None:
        return next((each for each in self.open_contexts() if each._device.owns(queue)), None)

    def _adopt(self, native: Any) -> Context:
        for name in loader.imported():
            key = loader.load(name).key_of(native)
            if key is not None:
                found = self._get(name, key, native)
                found._device.name_default_queue(native)
                return found
        raise TypeError(
            "expected a name such as 'cuda:0', a CuPy Device or Stream, or a PyOpenCL Context or "
            f"CommandQueue, not {native!r}."
        )

    def _find(self, name: str, key: Hashable) -> Context | None:
        found = self._contexts.get((name, key))
        return None if found is None or found.closed else found

    def _get(self, name: str, key: Hashable, native: Any) -> Context:
        if (found := self._find(name, key)) is not None:
            return found
        with self._opening:
            return self._find(name, key) or self._open(name, key, native)

    def _open(self, name: str, key: Hashable, native: Any) -> Context:
        # These raise for a value that the import had to pass over.
        leaks.debug_setting()
        sanitize_setting()
        loader.check_device(name, key if isinstance(key, int) else None)
        backend = loader.load(name)
        device = backend.open(key, native)
        aliases = backend.aliases(device)
        # A program that adopts a new queue in each call would leave a cache behind with every one.
        if device.adopted:
            trim_pools(
                pool
                for pool in ledger.pools()
                if pool.reserved and pool.source.native_key == device.native_key
            )
        opened = self._contexts[name, key] = Context._over(device, self)
        for alias in aliases:
            self._contexts.setdefault((name, alias), opened)
        self.opened_count += 1
        self.routes.clear()  # A queue that another context served may now have its own.
        return opened

    def _search_pool(self, queue: Any) -> DevicePool:
        """Where `alloc` takes memory: the innermost pool or context, unless `queue` belongs to another."""
        if stack := entered.get():
            pool = self._pool_of(stack[-1])
            if queue is None or pool.source.owns(queue):
                return pool
        return (self._default() if queue is None else self._context_of(queue))._open_pool()

    def pool_in(self, native: Any) -> DevicePool:
        """As `alloc` chooses a pool, for memory that must be in this OpenCL context."""
        if (stack := entered.get()) and stack[-1].pool.source.native_key == native.int_ptr:
            return self._pool_of(stack[-1])
        known = [each for each in self.open_contexts() if each._device.native_key == native.int_ptr]
        return (known[0] if known else self.context(native))._open_pool()

    def _pool_of(self, entry: Entry) -> DevicePool:
        # A pool that closed during its own `with` block is returned, and refuses: another would escape
        # its limit. But a task may outlive the block that it was started in, and then gets the default pool.
        return self.context()._open_pool() if entry.pool.closed and not entry.running else entry.pool

    def _context_of(self, queue: Any) -> Context:
        ledger.check_fork()
        name = next((name for name in loader.imported() if loader.load(name).is_queue(queue)), None)
        if name is None:
            raise TypeError(f"queue must be a pyopencl.CommandQueue or a cupy.cuda.Stream, not {queue!r}.")
        key = loader.load(name).key_of(queue)
        found = self._contexts.get((name, key))
        if found is None and not isinstance(key, int):
            # One context serves all the queues of a native context, so that they share a pool and a limit.
            found = self._serving(queue)
        return found or self.context(queue)

    def _after_fork(self) -> None:
        self._opening = threading.RLock()  # Another thread of the parent may have held it.
        if ledger.forked:
            # The child's exit must not run the destructors of the parent's native objects.
            ctypes.pythonapi.Py_IncRef(
                ctypes.py_object((self.open_contexts(), ledger.pools(), releases.waiting))
            )


def _chosen_by_environment() -> str | None:
    text = os.environ.get("DEVMEM_DEVICE", "").strip()
    if not text:
        return None
    name, index = parse_device(text, "DEVMEM_DEVICE")
    if name == "cuda" and index:
        raise NoDeviceError(
            f"DEVMEM_DEVICE={text!r} would put devmem on another device than CuPy's current one. "
            f"{_how_to_choose(index)}"
        )
    return name if name == "cuda" else text


def _how_to_choose(index: int) -> str:
    """CUDA numbers the cards in the order of CUDA_VISIBLE_DEVICES, where that is set."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return f"Set CUDA_VISIBLE_DEVICES={index} and DEVMEM_DEVICE=cuda."
    cards = [card.strip() for card in visible.split(",") if card.strip()]
    if index < len(cards):
        return f"Set CUDA_VISIBLE_DEVICES={cards[index]} and DEVMEM_DEVICE=cuda."
    return f"CUDA_VISIBLE_DEVICES={visible!r} has no cuda:{index}. Use one card and DEVMEM_DEVICE=cuda."


def _used_by_the_program() -> str | None:
    """A back end that is the only one imported, and in which the program has a context of its own."""
    imported = loader.imported()
    with suppress(Exception):  # It has no working driver, which the usual search will say.
        if len(imported) == 1 and loader.load(imported[0]).has_programs_context():
            return imported[0]
    return None


def _first_working_backend() -> str:
    reasons = []
    for name in loader.LIBRARIES:
        try:
            loader.list_devices(name)
        except NoDeviceError as error:
            reasons.append(f"  {error}")
        else:
            return name
    raise NoDeviceError("\n".join(["no device was found. Tried:", *reasons]))

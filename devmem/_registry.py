"""Picks a back end, keeps one context per device, and takes them all down."""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _backends
from ._core import leaks
from ._core.arena import Shortcut
from ._core.backend import DeviceInfo
from ._core.context import Context
from ._core.errors import NoDeviceError
from ._core.gate import gate
from ._core.ledger import ledger
from ._core.pool import Pool
from ._core.sizes import format_bytes
from ._core.source import entered
from ._core.supply import trim_heaps
from ._diagnostics.report import forget_idle_lines
from ._diagnostics.snapshot import books, snapshot

if TYPE_CHECKING:
    from collections.abc import Hashable

    from ._core.arena import Arena
    from ._diagnostics.snapshot import Snapshot

_NAME = re.compile(rf"({'|'.join(_backends.LIBRARIES)})(?:\s*:\s*(\d{{1,9}}))?")

_contexts: dict[tuple[str, Hashable], Context] = {}
_opening = threading.RLock()
_default_name: list[str] = []
shortcut = Shortcut()


def context(device: Any = None) -> Context:
    """The `Context` for a device, made on first use and owned by devmem until `release_all()`.

    `device` is ``"cuda"``, ``"cuda:1"``, ``"opencl"``, ``"opencl:1"``, a ``cupy.cuda.Device``, or your own
    ``cl.Context`` or ``cl.CommandQueue``, which is adopted. With none it is the current context, else
    ``DEVMEM_DEVICE``, else CUDA if it has a device, else OpenCL. Raises `NoDeviceError` if none matches.
    """
    gate.check_fork()
    if isinstance(device, Context):
        return device
    if isinstance(device, DeviceInfo):
        device = device.id
    if isinstance(device, str):
        return _by_name(*_parse(device, "device"))
    if device is not None:
        return _adopt(device)
    if stack := entered.get():
        current = stack[-1].source._context()
        return context(stack[-1].origin) if current.closed else current
    return _default()


def _parse(text: str, what: str) -> tuple[str, int | None]:
    match = _NAME.fullmatch(text.strip().strip("'\"").strip().lower())
    if match is None:
        raise NoDeviceError(f"{what}={text!r} names no device. Use 'cuda', 'cuda:1', 'opencl' or 'opencl:1'.")
    return match[1], None if match[2] is None else int(match[2])


def _default() -> Context:
    if _default_name:
        return context(_default_name[0])
    if text := os.environ.get("DEVMEM_DEVICE", "").strip():
        name, index = _parse(text, "DEVMEM_DEVICE")
        if name == "cuda" and index:
            raise NoDeviceError(
                f"DEVMEM_DEVICE={text!r} would put devmem on another device than CuPy's current one. "
                f"Set CUDA_VISIBLE_DEVICES={index} and DEVMEM_DEVICE=cuda."
            )
        chosen = name if name == "cuda" else text
    else:
        chosen = _first_backend()
    found = context(chosen)
    _default_name[:] = [chosen if found.backend == "cuda" else found.device.id]
    return found


def _first_backend() -> str:
    reasons = []
    for name in _backends.LIBRARIES:
        try:
            _backends.list_devices(name)
        except NoDeviceError as error:
            reasons.append(f"  {error}")
        else:
            return name
    raise NoDeviceError("\n".join(["no device was found. Tried:", *reasons]))


def _by_name(name: str, index: int | None) -> Context:
    if index is None:
        if not any(key[0] == name for key in list(_contexts)):
            _backends.list_devices(name)
        return _get(name, _backends.load(name).default_key(), None)
    return _get(name, index, None)


def _adopt(native: Any) -> Context:
    for name in _backends.imported():
        key = _backends.load(name).key_of(native)
        if key is not None:
            return _get(name, key, native)
    raise TypeError(
        "expected a name such as 'cuda:0', a CuPy Device or Stream, or a PyOpenCL Context or CommandQueue, "
        f"not {native!r}."
    )


def _get(name: str, key: Hashable, native: Any) -> Context:
    found = _contexts.get((name, key))
    if found is not None and not found.closed:
        return found
    with _opening:
        found = _contexts.get((name, key))
        if found is None or found.closed:
            _backends.check_device(name, key if isinstance(key, int) else None)
            backend = _backends.load(name)
            device = backend.open(key, native)
            aliases = backend.aliases(device)
            # A program that adopts a new queue in each call would leave a cache behind with every one.
            if device.adopted:
                trim_heaps([heap for heap in ledger.heaps() if heap.device.native_key == device.native_key])
            found = _contexts[name, key] = Context._over(device, _forget)
            for alias in aliases:
                _contexts.setdefault((name, alias), found)
            shortcut.clear()  # A queue that another context served may now have its own.
        return found


def _forget(closed: Context) -> None:
    shortcut.clear()
    for key, each in list(_contexts.items()):
        if each is closed:
            _contexts.pop(key, None)


def _open_contexts() -> list[Context]:
    return list(dict.fromkeys(list(_contexts.values())))


def current_arena(queue: Any) -> Arena:
    """Where `alloc` takes memory: the innermost pool or context, unless `queue` belongs to another."""
    stack = entered.get()
    if stack:
        source = stack[-1].source
        arena = context()._open_arena() if source._has_successor() else source._open_arena()
    elif queue is None:
        arena = shortcut.arena = _default()._open_arena()
    else:
        return shortcut.remember(queue, _context_of(queue)._open_arena())
    return arena if queue is None or arena.heap.device.owns(queue) else _context_of(queue)._open_arena()


def _context_of(queue: Any) -> Context:
    gate.check_fork()
    name = next((name for name in _backends.imported() if _backends.load(name).is_queue(queue)), None)
    if name is None:
        raise TypeError(f"queue must be a pyopencl.CommandQueue or a cupy.cuda.Stream, not {queue!r}.")
    key = _backends.load(name).key_of(queue)
    found = _contexts.get((name, key))
    if found is None and not isinstance(key, int):
        # One context serves all the queues of a native context, so that they share a pool and a limit.
        found = next((each for each in _open_contexts() if each._device.owns(queue)), None)
    return found or context(queue)


def devices() -> list[DeviceInfo]:
    """The devices of every back end that works, CUDA first. It opens no context."""
    found = []
    for name in _backends.LIBRARIES:
        with suppress(NoDeviceError):
            found += _backends.list_devices(name)
    return found


def trim() -> int:
    """Empty every pool's cache and the libraries' own, and return the device bytes given back.

    Open buffers are left alone. CuPy's FFT plans, which it caches by thread, go for the calling thread.
    """
    gate.check_fork()
    # First, because FFT plans may hold memory from one of our pools.
    from_libraries = _trim_libraries()
    return from_libraries + trim_heaps(ledger.heaps())


def _trim_libraries() -> int:
    return sum(_backends.load(name).trim_caches() for name in _backends.imported())


def release_all() -> Snapshot:
    """Finish queued work and close every buffer, pool and context. Return what was still open.

    Memory under a reachable handle or array is not freed: it is retained, and logged to the ``devmem``
    logger. Adopted contexts and queues stay usable by their owner, and `context()` makes new contexts.
    """
    if gate.forked or sys.is_finalizing():  # The memory goes with the process.
        return books()
    before = snapshot()
    if leaks.debugging[0]:
        leaks.log_open(gate.run(ledger.leases), "release_all()")
    _default_name.clear()
    checks = [each._shut() for each in _open_contexts()]
    try:
        trim()
    except Exception as error:
        leaks.logger.warning("release_all() could not empty the caches: %s", error)
    for check in checks:
        if check is not None and (problem := check()):
            leaks.logger.warning("release_all(): %s", problem)
    after = snapshot()
    forget_idle_lines(after)
    for site in after.sites:
        if site.retained_bytes:
            leaks.logger.warning(
                "release_all() could not give back %s allocated at %s: an array or handle still holds it",
                format_bytes(site.retained_bytes),
                site._where(),
            )
    return before


@atexit.register
def _at_exit() -> None:
    if leaks.debugging[0] and not gate.forked:
        leaks.log_open(gate.run(ledger.leases), "exit")


def _after_fork() -> None:
    _opening._at_fork_reinit()  # type: ignore[attr-defined]
    if gate.forked:
        # The child's exit must not run the destructors of the parent's native objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((_open_contexts(), ledger.heaps())))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
Pool._find_context = context

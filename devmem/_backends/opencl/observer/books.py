"""Starts the observer, and puts what it sees on devmem's books. It needs no PyOpenCL."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from typing import TYPE_CHECKING, NamedTuple

from ...._core import loader, log
from ...._core.backend import DeviceInfo
from ...._core.ledger import Misuse, ledger
from ...._core.log import note_gap
from ...._core.ordering import releases
from ...._core.origins import without_installation
from ...._core.units import format_bytes
from ...._native.sites import describe
from ...meters import DRM, RESIDENT, nvidia_meter
from . import native

if TYPE_CHECKING:
    from collections.abc import Callable

    from ...._core.backend import Meter
    from ...._core.ledger import Account
    from ...._native.sites import CallSite
    from .native import Loader

OTHER_CONTEXT, _RELEASE = 2, 3  # As in `Misuse` of records.h.
_MAY_SPILL = -1  # As in records.h.
# OpenCL's names for what is asked of a device.
_TYPE, _MAX_MEM_ALLOC_SIZE, _GLOBAL_MEM_SIZE, _NAME, _PARENT_DEVICE = 0x1000, 0x1010, 0x101F, 0x102B, 0x1042
_NVIDIA_PCI = (0x400A, 0x4008, 0x4009)  # The domain, the bus and the slot.
_TYPE_CPU = 2

# Once PyOpenCL is hooked: the addresses of its devices, whose order gives each its id.
numbered: list[Callable[[], list[int]]] = []


@functools.cache
def start() -> bool:
    """Says whether the observer can attach on this system."""
    native.listen(ledger, sys.modules[__name__], threading.main_thread().ident or 0)
    releases.collectors.append(_collect)
    atexit.register(native.stop_reading_frames)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: native.after_fork(ledger.forked, threading.get_ident()))
    return native.start()


def _collect() -> None:
    native.collect()
    for path in native.take_failures():
        note_gap(f"the OpenCL calls of {os.fsdecode(path)} could not be watched")
        log.warning(
            "cannot watch the OpenCL calls of %s. Its memory is not tracked. Before it works on a buffer of "
            "devmem's, call used_on() with its queue.",
            os.fsdecode(path),
        )


# The native module calls the rest.


@functools.lru_cache(4096)
def site_at(file: str, line: int, function: str) -> CallSite:
    return ledger.sites.site_at((file, line, function))


@functools.cache
def library_at(path: bytes) -> CallSite:
    return ledger.sites.place(without_installation(os.path.normpath(os.fsdecode(path))))


def program_has_new_context() -> None:
    for callback in loader.on_new_context:
        callback()


def made_by_a_library() -> None:
    if ledger.sanitizer is not None:
        log.note_unguarded("the memory that a C library allocates")


def could_not_listen(error: Exception) -> None:
    note_gap(f"a C library's allocation could not be counted ({error!r})")


def failed(account: Account, nbytes: int, is_over_limit: bool, calls: list[CallSite] | None) -> None:
    ledger.note_failure(account, nbytes, account.describe_run_limit() if is_over_limit else None, calls)


class Refusal(NamedTuple):
    """A call that the observer kept from the driver. The last two are numbers of source lines."""

    misuse: int
    is_devmems: bool
    nbytes: int
    made_at: int
    closed_at: int

    def explain(self) -> tuple[str, str]:
        """What was wrong, and the fix."""
        made_at = describe(*ledger.sites.key_of(self.made_at))
        buffer = f"the {format_bytes(self.nbytes)} buffer allocated at {made_at}"
        if self.misuse == OTHER_CONTEXT:
            return f"{buffer} is in another OpenCL context than this queue", (
                "Allocate it inside `with devmem.context(queue):` or with queue=queue, "
                "or build the kernel for buf.context.handle."
                if self.is_devmems
                else "Make the buffer, the kernel and the queue in one context."
            )
        if self.misuse == _RELEASE:
            return f"{buffer} was released more often than it was retained", (
                "Release it once for its creation and once for each retain. from_int_ptr(retain=False) takes "
                "over a reference."
            )
        if self.closed_at == _MAY_SPILL:
            return f"{buffer} is in a pool that spills, and a kernel's argument has outlived its handle", (
                "Keep its `data` in a variable until the launch, which stops it from being spilled. "
                "Or set the arguments again."
            )
        end = "freed with its last reference"
        if self.closed_at and (self.is_devmems or self.closed_at != self.made_at):
            closed_at = describe(*ledger.sites.key_of(self.closed_at))
            end = f"{'closed' if self.is_devmems else 'released'} at {closed_at}"
        return f"{buffer} was {end}, but a kernel's argument or a saved handle still points to it", (
            f"{'Keep it open' if self.is_devmems else 'Keep a reference to it'} until its last use, "
            "or set the arguments again. A kernel does not keep its arguments alive."
        )

    def __str__(self) -> str:
        return ". ".join(self.explain())


def refused(fields: tuple[int, bool, int, int, int], calls: list[CallSite] | None, is_pyopencl: bool) -> None:
    refusal = Refusal(*fields)
    if not is_pyopencl or refusal.misuse == _RELEASE:  # Those callers get no error that could say why.
        log.error("an OpenCL call was refused: %s", refusal)
    if ledger.on_misuse is not None:
        made_at = ledger.sites.key_of(refusal.made_at)
        ledger.on_misuse(Misuse(*refusal.explain(), refusal.nbytes, made_at), calls)


def account_of(loader: Loader, device: int) -> tuple[Account, bool]:
    """The account, and whether the address will always stand for it, which a sub-device's does not."""

    def number(name: int) -> int:
        return int.from_bytes(loader.device_info(root, name), sys.byteorder)

    root = device
    while parent := number(_PARENT_DEVICE):  # A sub-device shares its parent's memory.
        root = parent
    known = list(
        dict.fromkeys([*[each for listing in numbered for each in listing()], *loader.devices(), root])
    )
    name = loader.device_info(root, _NAME).decode(errors="replace").strip("\0").strip()
    info = DeviceInfo(
        f"opencl:{known.index(root)}", name, number(_GLOBAL_MEM_SIZE), number(_MAX_MEM_ALLOC_SIZE)
    )
    meter: Meter | None = RESIDENT if number(_TYPE) & _TYPE_CPU else DRM
    if meter is DRM and loader.device_info(root, _NVIDIA_PCI[1]):
        meter = nvidia_meter(*map(number, _NVIDIA_PCI))
    return ledger.account(info, meter), root == device

"""Debug mode and the sanitizer, as a program turns them on. Both need tracking, to see all memory."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .._core.pools import leaks
from .._core.settings import switch
from .._core.units import format_bytes
from .._tracking.switch import keep_tracking, update_hooks

if TYPE_CHECKING:
    from .._core.sanitizer.switch import Sanitize


def debug(on: bool = True) -> leaks.Debug:
    """Turn debug mode on or off for the process, or for a ``with`` block.

    Allocations record their whole stack. The ``devmem`` logger gets a warning for each buffer that a
    finalizer reclaims. At `release_all()` or exit it gets one for each line that still holds memory, in
    buffers, in handles of closed ones or in the libraries' own arrays.
    It turns tracking on, which then stays on.
    """
    if on:
        keep_tracking()
    return leaks.set_debugging(on)


def _pytorchs_tensors() -> list[str]:
    if "torch" not in sys.modules:
        return []
    from .._backends import pytorch  # Here, as it loads NumPy.

    return [
        f"{format_bytes(each.in_use)} in PyTorch's tensors on {each.device_id}"
        for each in pytorch.pools()
        if each.in_use
    ]


leaks.other_holdings.append(_pytorchs_tensors)


def sanitize(on: bool = True) -> Sanitize:
    """Turn the sanitizer on or off for the process, or for a ``with`` block.

    New device memory is filled with 0xFF and gets guard bytes, and freed memory waits in a quarantine.
    A write to a guard raises `CorruptionError` by the buffer's next `get()` or `close()`. Other damage raises
    at the end of the block, or in `release_all()`. It covers CuPy's and PyOpenCL's own memory too.
    It turns tracking on, which then stays on.
    """
    from .._core.sanitizer.switch import set_sanitizing  # Here, as it loads NumPy.

    setting = set_sanitizing(on)
    if on:
        keep_tracking()
        update_hooks()
    return setting


def follow_settings() -> None:
    """``DEVMEM_DEBUG`` and ``DEVMEM_SANITIZE`` need tracking as the calls do."""
    try:
        is_wanted = switch("DEVMEM_DEBUG", False) or switch("DEVMEM_SANITIZE", False)
    except ValueError:  # pytest imports devmem in every run. Opening a device raises for a bad value.
        return
    if is_wanted:
        keep_tracking()

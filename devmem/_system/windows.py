"""The Win32 calls that the standard library does not offer."""

from __future__ import annotations

import atexit
import ctypes
import functools
import signal
import sys
from ctypes import wintypes
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32")

_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_EXTENDED_LIMIT_INFORMATION = 9
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x1, 0x100


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64-bit Windows."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("rest", ctypes.c_byte * 124))


def _open(name: str, *arguments: object) -> wintypes.HANDLE:
    """Call a function that returns a handle."""
    function = _kernel[name]
    function.restype = wintypes.HANDLE
    return wintypes.HANDLE(function(*arguments))


@functools.cache
def _job() -> wintypes.HANDLE:
    """Windows closes it when this process ends, and then kills its members, but not their children."""
    job = _open("CreateJobObjectW", None, None)
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    _kernel.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    return job


def end_with_this_process(pid: int) -> None:
    """It does nothing if that process has ended already."""
    process = _open("OpenProcess", _PROCESS_TERMINATE | _PROCESS_SET_QUOTA, False, pid)
    if process:
        _kernel.AssignProcessToJobObject(_job(), process)
        _kernel.CloseHandle(process)


def leave_working_set(address: int, nbytes: int) -> None:
    """Unlocking pages that are not locked does this, though the call then reports an error."""
    _kernel.VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))


def after_ctrl_c(callback: Callable[[], None]) -> None:
    """Call `callback` in another thread for each Ctrl-C that will raise `KeyboardInterrupt`.

    On Windows, Ctrl-C does not wake a thread that waits for a lock. The callback can end that wait.
    """

    def handle(event: int) -> bool:
        if event != signal.CTRL_C_EVENT or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return False
        signal.raise_signal(signal.SIGINT)  # First, so that the main thread finds it as soon as it wakes.
        callback()
        return True

    handler = ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)(handle)
    _kernel.SetConsoleCtrlHandler(handler, True)
    atexit.register(_kernel.SetConsoleCtrlHandler, handler, False)  # This also keeps the handler alive.

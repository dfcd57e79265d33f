"""What runs inside a worker process."""

from __future__ import annotations

import ctypes
import math
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress

import psutil
from loky import process_executor

from .._registry import context
from .footprint import Footprint
from .messages import Failure, dumps

_PR_SET_PDEATHSIG = 1

_footprint = Footprint()


def prepare(parent: int) -> None:
    _die_with(parent)
    # Ctrl-C reaches the whole process group, and what it means is for the parent to decide. Unlike
    # SIG_IGN, a handler is not inherited by the programs that a task runs.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # loky would replace a worker that has grown by 300 MB, whatever the user asked for.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf


def _die_with(parent: int) -> None:
    # The kernel's signal also ends a task that is stuck in a driver with the GIL held.
    if sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    threading.Thread(target=watch, name="devmem-parent", daemon=True).start()


def call(task: bytes, device: str | None) -> bytes | Failure:
    try:
        if device is not None and device.startswith("cuda:"):
            context(device).handle.use()  # For every task, as the last one may have switched.
        function, args, kwargs = pickle.loads(task)
        return dumps(function(*args, **kwargs))
    except BaseException as error:
        return Failure.of(error)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()


def has_grown(limit: int) -> bool:
    return _footprint.has_grown(limit)

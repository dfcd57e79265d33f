"""What runs inside a worker process."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil

from ..._api import context
from . import script_globals
from .footprint import Footprint
from .messages import Failure, dumps
from .nested_processes import send_code_by_value

if TYPE_CHECKING:
    from .launch import Connection

_PR_SET_PDEATHSIG = 1

depth = 0  # 0 in the user's own process, 1 in its workers, 2 in the workers that their tasks start.
device: str | None = None  # A worker's own device, if it was given one.
_footprint = Footprint()


def serve(connection: Connection, parent: int, own_depth: int) -> None:
    """Answer the parent's calls until it sends None."""
    global depth
    depth = own_depth
    _prepare(parent)
    with connection, suppress(EOFError, ConnectionError):  # The parent has died.
        connection.send("ready")
        while _answer(connection):
            pass
    if sys.version_info < (3, 13):
        # Here multiprocessing waits for child processes before it ends threads, so it would wait in vain for
        # the processes of an executor that a task left open. Python 3.13 ends threads first. Only this
        # private function does so earlier, and it can no longer change in these versions.
        threading._shutdown()  # type: ignore[attr-defined]


def _answer(connection: Connection) -> bool:
    """Answer one call. Its arguments and result are freed on return, so they never count as growth."""
    request = connection.recv()
    if request is None:
        return False
    function, args = request
    connection.send(function(*args))
    return True


def _prepare(parent: int) -> None:
    _die_with(parent)
    # Ctrl-C reaches the whole process group, and what it means is for the parent to decide. Unlike
    # SIG_IGN, a handler is not inherited by the programs that a task runs.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # A crash in native code prints the task's traceback, unless the user has chosen otherwise.
    if "PYTHONFAULTHANDLER" not in os.environ and sys.stderr is not None:
        faulthandler.enable()
    send_code_by_value()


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


def _use_card(name: str) -> None:
    """CUDA's current device belongs to the thread, and each new thread begins on device 0."""
    card, profile = context(name).handle, threading.getprofile()
    card.use()
    if not isinstance(profile, _ThreadStart):
        threading.setprofile(_ThreadStart(card, profile))


@dataclass
class _ThreadStart:
    """A profile function, which is how `threading` lets code run first in each new thread."""

    card: Any
    replaced: Any

    def __call__(self, frame: Any, event: Any, argument: Any) -> None:
        sys.setprofile(self.replaced)
        with suppress(RuntimeError):  # CUDA is broken, or lost to a fork. This thread may not need it.
            self.card.use()
        if self.replaced is not None:
            self.replaced(frame, event, argument)


def call(task: bytes, own_device: str | None) -> bytes | Failure:
    # If the task forks, its copy comes back here too. The copy must exit and not answer, because the parent
    # would take a second answer for that of the next call.
    global device
    worker, device = os.getpid(), own_device
    try:
        if device is not None and device.startswith("cuda:"):
            _use_card(device)  # For every task, as the last one may have switched.
        script_globals.start_afresh()
        function, args, kwargs = pickle.loads(task)
        result = function(*args, **kwargs)
        if os.getpid() != worker:
            sys.exit()
        return dumps(result)
    except BaseException as error:
        if os.getpid() != worker:
            raise
        return Failure.of(error)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()


def has_grown(limit: int) -> bool:
    try:
        return _footprint.has_grown(limit)
    except Exception:  # A worker that can no longer measure its memory is better replaced.
        return True

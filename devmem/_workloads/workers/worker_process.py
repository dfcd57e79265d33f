"""One worker process, as its parent sees it."""

from __future__ import annotations

import os
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import psutil

from ..._core.errors import WorkerError
from ..._system.processes import ending_of
from . import worker_main
from .launch import Connection, launch

if TYPE_CHECKING:
    from collections.abc import Callable
    from subprocess import Popen

T = TypeVar("T")

_POLL = 0.5
_GRACE = 10.0  # Seconds for a worker to exit by itself. A leaking driver may hang in its teardown.
_MAX_DEPTH = 10  # A task that starts itself in a new worker would otherwise fill the machine with processes.


class WorkerProcess:
    """Starts a worker, which runs one call at a time until `stop()`."""

    def __init__(self, device: str | None) -> None:
        if worker_main.depth >= _MAX_DEPTH:
            raise RuntimeError(
                f"workers are nested {_MAX_DEPTH} deep. Look for a task that starts itself in a new worker."
            )
        self.calls = 0
        self._ready = False
        self._connection_lock = threading.Lock()
        self._ended = threading.Event()
        started: Future[tuple[Popen[bytes], Connection]] = Future()
        threading.Thread(
            target=_start_and_wait, args=(device, started, self._ended), name="devmem-process", daemon=True
        ).start()
        self._process, self._connection = started.result()

    @property
    def alive(self) -> bool:
        """Ask between calls. A worker sends nothing then, so a readable connection is a closed one."""
        with suppress(OSError):
            return not self._ended.is_set() and not self._connection.poll()
        return False

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Return ``function(*args)`` from the worker, or raise `WorkerError` if the worker dies."""
        with self._connection_lock, suppress(EOFError, OSError):
            if not self._ready:
                self._wait_until_ready()
            self._connection.send((function, args))
            result: T = self._connection.recv()
            return result
        self._ended.wait(_GRACE)
        raise WorkerError(f"worker process {self._process.pid} {_describe_exit(self._process.returncode)}")

    def _wait_until_ready(self) -> None:
        # On Windows the connection does not close if the worker dies before it has taken over its end.
        while not self._connection.poll(_POLL):
            if self._ended.is_set():
                raise EOFError
        self._connection.recv()
        self._ready = True

    def stop(self) -> None:
        """End the process, and return once its memory is back."""
        with self._connection_lock:
            if not self._ended.is_set():
                # Closing our end would not be enough, as a forked copy of this process may hold it too.
                with suppress(OSError):
                    self._connection.send(None)
            if not self._ended.wait(_GRACE):
                self.kill()
            if self._ended.wait(_GRACE):  # Until then, `_start_and_wait` needs the connection.
                self._connection.close()

    def kill(self) -> None:
        """Kill the process, and the programs that its task started."""
        if self._process.returncode is None:
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                for each in [root, *root.children(recursive=True)]:
                    with suppress(psutil.Error):
                        each.kill()


def _start_and_wait(
    device: str | None, started: Future[tuple[Popen[bytes], Connection]], ended: threading.Event
) -> None:
    """Start a worker, and set `ended` when it has exited.

    This needs a thread of its own. A worker asks Linux to kill it when its parent dies, and Linux takes the
    parent to be the thread that started it. So that thread must live as long as the worker does.
    """
    # CUDA's default device is CuPy's current one, which `worker_main.call` chooses.
    env = {} if device is None else {"DEVMEM_DEVICE": "cuda" if device.startswith("cuda") else device}
    try:
        with launch(worker_main.serve, (os.getpid(), worker_main.depth + 1), env) as (process, connection):
            started.set_result((process, connection))
            process.wait()
            _disconnect(connection)
    except BaseException as error:
        if started.done():
            raise
        started.set_exception(error)
    finally:
        ended.set()


def _disconnect(connection: Connection) -> None:
    """Wake a thread that is reading from a dead worker, or writing to it.

    The worker's death alone does not wake it if the worker has forked, since the child holds the worker's end
    of the connection open. Windows has no fork, and elsewhere the connection is a socket.
    """
    if sys.platform != "win32":
        with suppress(OSError):
            borrowed = socket.socket(fileno=connection.fileno())
            try:
                borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()


def _describe_exit(code: int | None) -> str:
    rest = "The next call gets a new process."
    if code is None:
        return f"stopped answering. {rest}"
    if (name := ending_of(code)) is None:
        return f"exited with code {code} before its call returned. {rest}"
    number = f"signal {-code}" if code < 0 else f"exit code 0x{code:X}"
    hints = {
        "SIGKILL": "If nobody killed it, memory ran out: use fewer workers, max_growth or share().",
        "SIGSEGV": "Native code crashed: see the traceback that it wrote to stderr.",
    }
    return f"was killed by {name} ({number}). {hints.get(name, rest)}"

"""One worker process. It has a loky executor to itself, because a death fails all of an executor's calls.

This is the only module that reaches into loky from the parent's side.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
from loky import process_executor
from loky.backend import get_context

from .._core.errors import WorkerError
from . import inside

if TYPE_CHECKING:
    from collections.abc import Callable

T = TypeVar("T")

_POLL = 0.5
_GRACE = 10.0  # Seconds for a worker to exit by itself. A leaking driver may hang in its teardown.


def before_exit(hook: Callable[[], None]) -> None:
    """Run `hook` at exit, while loky still accepts calls and can start processes."""
    register = threading._register_atexit  # type: ignore[attr-defined]
    # Hooks run newest first. Left alone, loky registers its own again for every executor.
    register(process_executor._python_exit)
    process_executor.process_pool_executor_at_exit = True
    register(hook)


class Process:
    def __init__(self, device: str | None) -> None:
        self.calls = 0
        self._stopping = threading.Lock()
        started: Future[Any] = Future()
        threading.Thread(target=_keep, args=(device, [started]), name="devmem-keeper", daemon=True).start()
        self._executor, self._process = started.result()
        self._manager: threading.Thread = self._executor._executor_manager_thread

    @property
    def alive(self) -> bool:
        return self._process.exitcode is None and not wait([self._process.sentinel], 0)

    def call(self, function: Callable[..., T], *args: object) -> T:
        with suppress(BrokenExecutor):
            future: Future[T] = self._executor.submit(function, *args)
            # loky learns of a death from the pipes, which a child of the worker may still hold open.
            while self._process.exitcode is None:
                with suppress(TimeoutError):
                    return future.result(_POLL)
            with suppress(TimeoutError):
                return future.result(_POLL)
        raise WorkerError(f"worker process {self._process.pid} {_fate(self._exit_code())}")

    def _exit_code(self) -> int | None:
        # Another thread may have reaped the process and not yet stored the code.
        deadline = time.monotonic() + _GRACE
        while self._process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        code: int | None = self._process.exitcode
        return code

    def stop(self) -> None:
        """End the process, and return once its memory is back."""
        with self._stopping:
            self._executor.shutdown(wait=False, kill_workers=self._process.exitcode is not None)
        self._manager.join(_GRACE)
        if self._manager.is_alive():
            self.kill()
            self._manager.join(_GRACE)

    def kill(self) -> None:
        """Kill the process, and the programs that its task started."""
        if self._process.exitcode is None:
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                for each in [root, *root.children(recursive=True)]:
                    with suppress(psutil.Error):
                        each.kill()


def _keep(device: str | None, handover: list[Future[Any]]) -> None:
    """Start a worker and outlive it: Linux signals a parent's death when the starting thread ends.

    It keeps no path to the executor, which shuts down when its owner drops it.
    """
    try:
        executor, process = _start(device)
    except BaseException as error:
        handover.pop().set_exception(error)
        return
    handover.pop().set_result((executor, process))
    del executor
    wait([process.sentinel])


def _start(device: str | None) -> tuple[Any, Any]:
    # CUDA's default device is CuPy's current one, which `inside.call` chooses.
    env = {} if device is None else {"DEVMEM_DEVICE": "cuda" if device.startswith("cuda") else device}
    executor = process_executor.ProcessPoolExecutor(
        1, context=get_context("loky"), initializer=inside.prepare, initargs=(os.getpid(),), env=env
    )
    if hasattr(signal, "pthread_sigmask"):
        resource_tracker.ensure_running()  # Its first start unblocks the signal.
        # Inherited, this shields the worker from Ctrl-C until it has its handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    executor._adjust_process_count()
    (process,) = executor._processes.values()
    executor._start_executor_manager_thread()
    # While we hold the worker's ends of the pipes, its death in mid-message leaves us waiting for good.
    if os.name == "posix":
        executor._result_queue._writer.close()
        executor._call_queue._reader.close()
    return executor, process


def _fate(code: int | None) -> str:
    rest = "The next call gets a new process."
    if code is None:
        return f"stopped answering. {rest}"
    if code >= 0:
        return f"exited with code {code} before its call returned. {rest}"
    name = next((each.name for each in signal.Signals if each == -code), "a signal")
    hints = {
        "SIGKILL": "If nobody killed it, memory ran out: use fewer workers, max_growth or share().",
        "SIGSEGV": "Native code crashed: see the traceback that it wrote to stderr.",
    }
    return f"was killed by {name} (signal {-code}). {hints.get(name, rest)}"

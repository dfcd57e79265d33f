"""Hands calls to worker processes, and decides when one is replaced."""

from __future__ import annotations

import atexit
import heapq
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from ..._core.errors import ForkError, WorkerError
from ..._core.weak import live_values
from . import messages, worker_main
from .waiting_calls import WaitingCall, WaitingCalls
from .worker_process import WorkerProcess

if sys.platform == "win32":
    from ..._system.windows import after_ctrl_c

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future

_THREAD_NAME = "devmem-workers"


class WorkerPool:
    """Numbered slots, each with at most one process. A thread takes a slot for the length of a call."""

    def __init__(self, devices: list[str | None], max_tasks: int | None, max_growth: int | None) -> None:
        self._devices = devices
        self._max_tasks = max_tasks
        self._max_growth = max_growth
        self._pid = os.getpid()
        self._threads = ThreadPoolExecutor(len(devices), _THREAD_NAME)
        self._waiting = WaitingCalls()
        self._lock = threading.Lock()
        self._free = list(range(len(devices)))
        self._processes: dict[int, WorkerProcess] = {}
        self._killed = False
        self._shut_down = False
        self._exit_watch: _ExitWatch | None = None
        _pools[id(self)] = self

    @property
    def is_busy(self) -> bool:
        return len(self._free) < len(self._devices)

    def submit(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Future[Any]:
        if os.getpid() != self._pid:
            raise ForkError(
                "these Workers belong to the process that this one was forked from. Make new ones."
            )
        with self._lock:
            if self._exit_watch is None and not self._shut_down:
                # The reference is weak, so that a pool that its user drops can be collected.
                self._exit_watch = _ExitWatch(partial(_clean_up, weakref.ref(self), self._processes))
        # A future's callback runs in a thread that serves the calls, and so must not wait for them.
        if not threading.current_thread().name.startswith(_THREAD_NAME):
            self._waiting.wait_for_room()
        try:
            call = self._waiting.add((function, args, kwargs))
        except Exception as error:  # What cannot be pickled fails its own future, as in other executors.
            return self._threads.submit(_raise, error)
        try:
            future = self._threads.submit(self._run, call)
        except BaseException:
            call.drop()
            raise
        future.add_done_callback(lambda _: call.drop())  # It may be cancelled.
        return future

    def _run(self, call: WaitingCall) -> Any:
        pickled = call.take()
        with self._lock:
            slot = heapq.heappop(self._free)
        try:
            outcome = self._run_in(slot, pickled)
        finally:
            with self._lock:
                heapq.heappush(self._free, slot)
        del pickled
        return messages.unpack(outcome)

    def _run_in(self, slot: int, task: bytes) -> bytes | messages.Failure:
        process = self._process_in(slot)
        replace = True
        try:
            outcome = process.call(worker_main.call, task, self._devices[slot])
            process.calls += 1
            replace = process.calls == self._max_tasks or self._has_grown(process)
        except WorkerError:
            if self._killed:
                raise WorkerError(
                    "the worker was killed by SIGKILL, as its parent was interrupted."
                ) from None
            raise
        finally:
            if replace:
                self._retire(slot)
        return outcome

    def _process_in(self, slot: int) -> WorkerProcess:
        process = self._processes.get(slot)
        if process is None or not process.alive:  # Death while idle is no fault of the next call.
            self._retire(slot)
            process = self._processes[slot] = WorkerProcess(self._devices[slot])
            if self._killed:  # `kill()` may have listed the processes just before this one was added.
                process.kill()
        return process

    def _has_grown(self, process: WorkerProcess) -> bool:
        # A call of its own, so that the task's arguments and result are not counted.
        try:
            return self._max_growth is not None and process.call(worker_main.has_grown, self._max_growth)
        except WorkerError:  # The task had finished before the worker died, so its outcome stands.
            return True

    def _retire(self, slot: int) -> None:
        process = self._processes.get(slot)
        if process is not None:
            process.stop()
            self._processes.pop(slot, None)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._refuse_calls(cancel_futures)
        if not wait:
            threading.Thread(target=self._finish, name="devmem-shutdown").start()
            return
        try:
            self._finish()
        except KeyboardInterrupt:
            self.kill()
            raise

    def _refuse_calls(self, cancel_futures: bool) -> None:
        with self._lock:
            self._shut_down = True
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)

    def _finish(self) -> None:
        self._threads.shutdown()
        for slot in list(self._processes):
            self._retire(slot)
        if self._exit_watch is not None:
            self._exit_watch.close()

    def kill(self) -> None:
        """Cancel the calls that wait, and fail those that run."""
        if os.getpid() != self._pid:
            return
        self._killed = True
        self._refuse_calls(cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._finish()


def _raise(error: Exception) -> NoReturn:
    raise error


def _clean_up(reference: weakref.ref[WorkerPool], processes: dict[int, WorkerProcess]) -> None:
    """End a pool's processes, because the program is exiting or the pool was dropped or shut down."""
    pool = reference()
    if pool is None:  # Every submitted call refers to its pool, so none is left to finish.
        for process in processes.values():
            process.stop()
    elif _ended_by_ctrl_c():
        pool.kill()
    else:
        pool.shutdown(wait=True, cancel_futures=False)


def _ended_by_ctrl_c() -> bool:
    # The interpreter stores the exception that ends a program. A prompt stores every one, and carries on.
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")


_pools: weakref.WeakValueDictionary[int, WorkerPool] = weakref.WeakValueDictionary()


@atexit.register
def _kill_remaining() -> None:
    """Calls are still running by now only if Ctrl-C interrupted the wait for them at exit."""
    for pool in live_values(_pools):
        pool.kill()


def _kill_busy() -> None:
    for pool in live_values(_pools):
        if pool.is_busy:
            pool.kill()


if sys.platform == "win32":  # The main thread may be waiting for a call, and would not notice Ctrl-C.
    after_ctrl_c(_kill_busy)


class _ExitWatch:
    """Calls `callback` once, in a thread that the interpreter waits for.

    That happens when the program begins to exit, or when the watch is closed or garbage collected.
    Making one raises `RuntimeError` if the program is exiting already.

    `atexit` is too late for this: it runs once the threads have finished, and a thread that waits for a stuck
    worker never finishes. But `ThreadPoolExecutor` ends its idle threads earlier. So this keeps an executor
    with one idle thread, and waits for that thread to end.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._executor = ThreadPoolExecutor(1, "devmem-idle")
        idle_thread = self._executor.submit(threading.current_thread)

        def watch() -> None:
            idle_thread.result().join()
            callback()

        self._thread = threading.Thread(target=watch, name="devmem-exit-watch", daemon=False)
        self._thread.start()

    def close(self) -> None:
        """Have the callback called now, and wait for it unless it is the caller."""
        self._executor.shutdown(wait=False)
        if threading.current_thread() is not self._thread:
            self._thread.join()

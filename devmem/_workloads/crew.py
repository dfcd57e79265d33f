"""Hands calls to worker processes, and decides when one is replaced."""

from __future__ import annotations

import heapq
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from .._core.errors import ForkError, WorkerError
from . import inside, messages
from .process import Process, before_exit

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future


class Crew:
    """Numbered seats, each with at most one process. A thread takes a seat for the length of a call."""

    def __init__(self, devices: list[str | None], max_tasks: int | None, max_growth: int | None) -> None:
        self._devices = devices
        self._max_tasks = max_tasks
        self._max_growth = max_growth
        self._pid = os.getpid()
        self._threads = ThreadPoolExecutor(len(devices), "devmem-workers")
        self._lock = threading.Lock()
        self._free = list(range(len(devices)))
        self._processes: dict[int, Process] = {}
        self._killed = False
        _crews.add(self)

    def submit(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Future[Any]:
        if os.getpid() != self._pid:
            raise ForkError(
                "these Workers belong to the process that this one was forked from. Make new ones."
            )
        return self._threads.submit(self._run, (function, args, kwargs))

    def _run(self, task: object) -> Any:
        pickled = messages.dumps(task)
        with self._lock:
            seat = heapq.heappop(self._free)
        try:
            outcome = self._run_in(seat, pickled)
        finally:
            with self._lock:
                heapq.heappush(self._free, seat)
        del pickled
        return messages.unpack(outcome)

    def _run_in(self, seat: int, task: bytes) -> bytes | messages.Failure:
        process = self._process_in(seat)
        spent = True
        try:
            outcome = process.call(inside.call, task, self._devices[seat])
            process.calls += 1
            spent = process.calls == self._max_tasks or self._has_grown(process)
        except WorkerError:
            if self._killed:
                raise WorkerError(
                    "the worker was killed by SIGKILL, as its parent was interrupted."
                ) from None
            raise
        finally:
            if spent:
                self._retire(seat)
        return outcome

    def _process_in(self, seat: int) -> Process:
        process = self._processes.get(seat)
        if process is None or not process.alive:  # Death while idle is no fault of the next call.
            self._retire(seat)
            process = self._processes[seat] = Process(self._devices[seat])
            if self._killed:  # By a thread that may have missed this process.
                process.kill()
        return process

    def _has_grown(self, process: Process) -> bool:
        # A call of its own, so that the task's arguments and result are not counted.
        try:
            return self._max_growth is not None and process.call(inside.has_grown, self._max_growth)
        except Exception:  # The task's outcome is in hand, and a process that cannot answer is spent.
            return True

    def _retire(self, seat: int) -> None:
        process = self._processes.get(seat)
        if process is not None:
            process.stop()
            self._processes.pop(seat, None)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        if not wait:
            threading.Thread(target=self._finish, name="devmem-shutdown").start()
            return
        try:
            self._finish()
        except KeyboardInterrupt:
            self.kill()
            raise

    def _finish(self) -> None:
        self._threads.shutdown()
        for seat in list(self._processes):
            self._retire(seat)

    def kill(self) -> None:
        """Cancel the calls that wait, and fail those that run."""
        if os.getpid() != self._pid:
            return
        self._killed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._finish()


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


def _at_exit() -> None:
    """Finish the submitted calls, as every executor does, unless Ctrl-C is what ends the program."""
    crews = list(_crews)
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    try:
        for crew in [] if interrupted else crews:
            crew.shutdown(True, False)
    finally:
        for crew in crews:
            crew.kill()


before_exit(_at_exit)

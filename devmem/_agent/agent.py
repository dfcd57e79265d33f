"""Records this process, and keeps its state in a file for the `devmem run` that started it."""

from __future__ import annotations

import atexit
import importlib
import json
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from .._backends.opencl.observer import native as observer
from .._core.import_hooks import AfterImport
from .._reports.recording import Recording

if TYPE_CHECKING:
    from .._reports.model import Process
    from .shadows import Shadows

_TRIGGERS = ("cupy", "pyopencl", "torch", "devmem._core.pool")  # Once one of these is loaded, so is NumPy.


def _apply_flags() -> None:
    """Those of `--pool` and `--limit`, which last as long as the process. `--sanitize` is a setting."""
    from .._core.ledger import ledger
    from .._core.sizes import read_limit
    from .._install import install

    if limit := os.environ.get("DEVMEM_RUN_LIMIT"):
        ledger.cap_for = partial(read_limit, limit, "--limit")
    if os.environ.get("DEVMEM_RUN_POOL"):
        install(pool=True)


class Agent:
    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._folder = os.environ["DEVMEM_RUN_FOLDER"]
        self._is_tracking = False
        self._begin()

    def _begin(self) -> None:
        self._file = os.path.join(self._folder, f"{os.getpid()}-{time.time_ns()}.json")
        self._final: Process | None = None
        self._recording = Recording(self._save)

    def start(self) -> None:
        AfterImport(_TRIGGERS, self._imported)
        for name in sys.modules.keys() & _TRIGGERS:
            self._imported(name)
        observer.call_for_new_libraries(self._loaded_opencl_library)
        observer.start()
        atexit.register(self._after_exit_handlers)  # Handlers run last to first.
        # This is the one hook that runs before the exit handlers, and in children of multiprocessing, which
        # skip those. `concurrent.futures` uses it too.
        threading._register_atexit(self._before_joining_threads)  # type: ignore[attr-defined]
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _imported(self, name: str) -> None:
        with self._shadows:
            if not self._is_tracking:
                self._is_tracking = True
                _apply_flags()
                self._recording.track()
            if name == "cupy":
                with suppress(Exception):  # A version that we do not know must not stop the program.
                    importlib.import_module("devmem._backends.cuda.pools").count_pinned()

    def _loaded_opencl_library(self) -> None:
        if "pyopencl" not in sys.modules:  # That one is hooked once its import is complete.
            self._imported("a C library")

    def _after_fork(self) -> None:
        self._recording.abandon()
        self._begin()
        if self._is_tracking:
            self._recording.track()

    def _before_joining_threads(self) -> None:
        multiprocessing = sys.modules.get("multiprocessing.process")
        is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
        if is_child and not any(
            not each.daemon and each is not threading.main_thread() for each in threading.enumerate()
        ):
            self._final_look()
        else:
            self._recording.save_now()
            atexit.register(self._final_look)  # As the last to be registered, it is the first to run.

    def _final_look(self) -> None:
        if self._final is None:
            # In a program that is not interactive, this is set only by the error that ended it.
            self._final = self._recording.finish(getattr(sys, "last_value", None))
            self._save(self._final)

    def _after_exit_handlers(self) -> None:
        self._final_look()
        if self._final is not None:
            self._recording.revise(self._final)
            self._save(self._final)
        self._recording.stop()

    def _save(self, state: Process) -> None:
        if state["devices"] or state["notes"] or state["findings"] or state["error"]:
            with suppress(OSError):  # The run is over, and this process has outlived it.
                with open(f"{self._file}.part", "w", encoding="ascii") as file:
                    file.write(json.dumps(state))
                os.replace(f"{self._file}.part", self._file)

"""Records this process, and keeps its record in a file for the `devmem run` that started it."""

from __future__ import annotations

import atexit
import dis
import importlib
import json
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ..._backends.opencl.observer import native as observer
from ..._core.import_hooks import AfterImport
from ..._system.files import replace
from ..collect.errors import contained
from ..collect.recording import Recording
from . import endings
from .children import follow_children

if TYPE_CHECKING:
    from ..record import Record
    from .shadows import Shadows

# Once one of these is loaded, so is NumPy.
_TRIGGERS = ("cupy", "pyopencl", "torch", "devmem._core.contexts.pool")


def _apply_flags() -> None:
    """Those of `--pool` and `--limit`, which last as long as the process. `--sanitize` is a setting."""
    from ..._core.ledger import ledger
    from ..._core.sizes import read_limit
    from ..._tracking.switch import install

    if limit := os.environ.get("DEVMEM_RUN_LIMIT"):
        ledger.run_limit_for = partial(read_limit, limit, "--limit")
    if os.environ.get("DEVMEM_RUN_POOL"):
        install(pool=True)


def _fatal_error() -> BaseException | None:
    """The error that ended the program. A notebook or a debugger sets `sys.last_value` too, and goes on."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if not isinstance(error, BaseException) or traceback is None:
        return None
    frame = traceback.tb_frame
    is_outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
    return error if is_outermost and not has_returned else None


class Agent:
    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._folder = os.environ["DEVMEM_RUN_FOLDER"]
        self._is_tracking = self._is_sanitizing = False
        self._begin()

    def _begin(self) -> None:
        name = os.path.join(self._folder, f"{os.getpid()}-{time.time_ns()}")
        self._file = f"{name}.json"
        self._final: Record | None = None
        with suppress(OSError):  # The run is over, and this process has outlived it.
            open(f"{name}.seen", "x").close()
        endings.note_crashes(os.fsencode(f"{name}.crash"))
        self._recording = Recording(self._save, self._end_if_terminating)

    def start(self) -> None:
        AfterImport(_TRIGGERS, self._imported)
        for name in sys.modules.keys() & _TRIGGERS:
            self._imported(name)
        observer.call_for_new_libraries(self._loaded_opencl_library)
        observer.start()
        follow_children()
        atexit.register(self._after_exit_handlers)  # Handlers run last to first.
        # This is the one hook that runs before the exit handlers, and in children of multiprocessing, which
        # skip those. `concurrent.futures` uses it too.
        threading._register_atexit(self._before_joining_threads)  # type: ignore[attr-defined]
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @contained("start tracking")
    def _imported(self, name: str) -> None:
        with self._shadows:
            if not self._is_tracking:
                self._is_tracking = True
                _apply_flags()
                self._recording.track()
            if name == "cupy":
                with suppress(Exception):  # A version that we do not know must not stop the program.
                    importlib.import_module("devmem._tracking.cuda.hooks").count_pinned()

    def _loaded_opencl_library(self) -> None:
        if "pyopencl" not in sys.modules:  # That one is hooked once its import is complete.
            self._imported("a C library")

    @contained("follow a forked process")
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

    @contained("take its final look")
    def _final_look(self) -> None:
        if self._final is None:
            self._final = self._recording.finish(_fatal_error())
            self._save(self._final)

    def _after_exit_handlers(self) -> None:
        self._final_look()
        if self._final is not None:
            self._recording.revise(self._final)
            self._save(self._final)
        self._recording.stop()
        endings.end_delay()

    def _read_guards_at_any_end(self) -> None:
        """`multiprocessing.Pool` ends its workers with SIGTERM, and `os._exit` runs no exit handler."""
        endings.delay_termination()
        if self._is_sanitizing:
            return
        self._is_sanitizing, real_exit = True, os._exit

        def _exit(status: int) -> NoReturn:
            try:
                self._recording.read_guards()
            finally:
                endings.end_delay()
                real_exit(status)

        os._exit = _exit

    def _end_if_terminating(self) -> None:
        if endings.is_terminating():
            try:
                self._recording.read_guards()
            finally:
                endings.end_delay()

    @contained("save its record")
    def _save(self, record: Record) -> None:
        endings.keep_noting_crashes()
        if record["is_sanitizing"]:
            self._read_guards_at_any_end()
        if record["devices"] or record["untracked"] or record["gaps"] or record["error"]:
            with suppress(OSError):  # The run is over, and this process has outlived it.
                with open(f"{self._file}.part", "w", encoding="ascii") as file:
                    file.write(json.dumps(record))
                replace(f"{self._file}.part", self._file)

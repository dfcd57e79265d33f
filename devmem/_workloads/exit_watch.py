"""Tells when the program begins to exit, before the interpreter waits for its threads.

`atexit` is too late for that: it runs once the threads have finished, and a thread that waits for a stuck
worker never finishes. The earlier hook, `threading._register_atexit`, is private. But `ThreadPoolExecutor`
uses it to end its idle threads, so we keep an executor with one idle thread, and wait for that thread to end.
"""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable


class ExitWatch:
    """Calls `callback` once, in a thread that the interpreter waits for.

    That happens when the program begins to exit, or when the watch is closed or garbage collected.
    Making one raises `RuntimeError` if the program is exiting already.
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

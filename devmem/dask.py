"""devmem on the workers of a Dask cluster. It needs the ``dask`` extra."""

from __future__ import annotations

import inspect
import os
import threading
import uuid
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import devmem

from ._core.contexts.pool import registry
from ._core.sizes import MAX_BYTES, parse_size
from ._diagnostics.snapshot import merge

try:
    from distributed import WorkerPlugin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"devmem.dask needs Dask ({error}). Install devmem's dask extra, or 'dask[distributed]'.",
        name=error.name,
    ) from error

if TYPE_CHECKING:
    from collections.abc import Awaitable

    from distributed import Client, Worker

    from ._core.sizes import Size
    from ._diagnostics.snapshot import Snapshot

__all__ = ["Plugin", "snapshot"]

# Workers can be threads of one process (``processes=False``), and then share one set of books.
_PROCESS = uuid.uuid4().hex
_lock = threading.Lock()
_workers: set[str] = set()
_undo = ExitStack()


class Plugin(WorkerPlugin):
    """Sets up devmem on each worker, present or future: ``client.register_plugin(Plugin("2GiB"))``.

    `limit` caps each worker process's default pools, as ``DEVMEM_LIMIT`` does. The plugin also calls
    `devmem.install()`. It owns the worker's device memory: when the worker closes, or the plugin is
    removed or replaced, it calls `devmem.release_all()`. Raises `InvalidSizeError` for a bad `limit`.

    Its name is ``"devmem"``, and it opens no device. Workers that are threads of one process share the limit
    and are counted once, and the teardown of one releases that whole process's device memory.
    """

    name = "devmem"

    def __init__(self, limit: Size | None = None) -> None:
        self._limit = None
        if limit is not None:
            nbytes = parse_size(limit, "limit", total=MAX_BYTES)
            self._limit = limit if isinstance(limit, str) else str(nbytes)  # "50%" is of the worker's device.

    def setup(self, worker: Worker) -> None:
        """Called by Dask on each worker. It opens no device."""
        with _lock:
            if not _workers:
                _undo.callback(devmem.release_all)
                _undo.enter_context(devmem.install())
            _workers.add(worker.id)
            if self._limit is not None:
                _undo.callback(_restore_limit, os.environ.get("DEVMEM_LIMIT"))
                os.environ["DEVMEM_LIMIT"] = self._limit
                for context in registry.open_contexts():
                    context.pool.limit = self._limit

    def teardown(self, worker: Worker) -> None:
        """Called by Dask on each worker. The last one in a process releases its device memory."""
        with _lock:
            _workers.discard(worker.id)
            if not _workers:
                _undo.close()


def _restore_limit(previous: str | None) -> None:
    if previous is None:
        os.environ.pop("DEVMEM_LIMIT", None)
    else:
        os.environ["DEVMEM_LIMIT"] = previous


def snapshot(client: Client) -> Snapshot:
    """One `Snapshot` of all the workers, with the memory of each source line summed over them.

    `peak_bytes` is the sum of their peaks. As with Dask's own calls, await it if the client is
    asynchronous. Raises what ``client.run`` raises for a worker that does not answer.

    `devices` adds up devices of the same id. A function that Dask sends by value, such as one from
    ``__main__``, may show as ``<dynamic-code>`` with its line and name.
    """
    if not hasattr(client, "run"):
        raise TypeError(f"snapshot() takes a distributed.Client, not a {type(client).__name__}.")
    answers = client.run(_answer)
    merged: Any = _merge_later(answers) if inspect.isawaitable(answers) else _merge(answers)
    return merged  # type: ignore[no-any-return]


def _answer() -> tuple[str, Snapshot]:
    return f"{_PROCESS}:{os.getpid()}", devmem.snapshot()


def _merge(answers: dict[str, tuple[str, Snapshot]]) -> Snapshot:
    return merge(dict(answers.values()).values())


async def _merge_later(answers: Awaitable[dict[str, tuple[str, Snapshot]]]) -> Snapshot:
    return _merge(await answers)

"""Runs calls in processes that can be thrown away, with whatever a driver leaked in them."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from ..._core import loader
from ..._core.backend import DeviceInfo
from ..._core.contexts.registry import parse_device
from ..._core.sizes import at_least, parse_size
from . import worker_main
from .worker_pool import WorkerPool

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future

    from ..._core.sizes import Size

P = ParamSpec("P")
T = TypeVar("T")


class Workers(Executor):
    """A `concurrent.futures.Executor` whose processes are replaced before their leaks add up.

    A worker is replaced after `max_tasks` calls, or once its process or device memory has grown by
    `max_growth` (bytes, or a string such as ``"1GiB"``) since the end of its first call. `devices` are
    names such as ``"cuda:1"``, or what `devices()` lists: they are dealt to the `max_workers` workers in
    turn, as their default devices. Nothing forks. Closures and functions from a notebook work.

    It owns its processes until `shutdown()` or the end of its ``with`` block. Ctrl-C there kills them,
    and so does this process's death. A worker's death fails that one future with `WorkerError`.
    Raises `ValueError` for a count below 1, `InvalidSizeError`, and `NoDeviceError`.

    A worker is a fresh interpreter with this one's `sys.path`, `sys.argv`, working folder, environment and
    options. On CUDA its device is also CuPy's current one, in the task's Python threads and its own `Workers`
    too. A C library's threads and other child processes start on device 0. A task may use `multiprocessing`,
    whose default start method there is ``spawn``, and `Workers` up to ten deep.

    If the program ends without `shutdown()`, the submitted calls finish first. Python 3.12.0 to 3.12.2 cannot
    start a new worker by then.
    """

    def __init__(
        self,
        max_workers: int = 1,
        *,
        max_tasks: int | None = None,
        max_growth: Size | None = None,
        devices: Iterable[str | DeviceInfo] | None = None,
    ) -> None:
        count = at_least(1, max_workers, "max_workers")
        tasks = None if max_tasks is None else at_least(1, max_tasks, "max_tasks")
        growth = None if max_growth is None else parse_size(max_growth, "max_growth")
        names = [worker_main.device] if devices is None else _device_names(devices)
        self._pool = WorkerPool([names[slot % len(names)] for slot in range(count)], tasks, growth)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue ``fn(*args, **kwargs)``. It is pickled now, so you may change its arguments afterwards.

        While the calls that wait hold more than 256 MiB of distinct data, this waits for one to start.
        The future raises the task's exception, with the worker's traceback as its cause, or
        `WorkerError`. An exception that cannot be pickled arrives as a `RuntimeError` with its text.
        Raises `RuntimeError` after `shutdown()`.
        """
        if not callable(fn):
            raise TypeError(f"the task must be callable, not a {type(fn).__name__}. Pass fn, not fn(...).")
        return self._pool.submit(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new calls, and end the processes once the submitted calls are done or cancelled."""
        self._pool.shutdown(wait, cancel_futures)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pool.kill()
        else:
            self.shutdown()


def _device_names(devices: object) -> list[str | None]:
    names: list[str | None] = []
    for device in devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]:
        text = device.id if isinstance(device, DeviceInfo) else device
        if not isinstance(text, str):
            raise TypeError(f"devices takes names such as 'cuda:0' or 'opencl:1', not {device!r}.")
        backend, index = parse_device(text, "devices")
        loader.check_device(backend, index)
        names.append(backend if index is None else f"{backend}:{index}")
    if not names:
        raise ValueError("devices is empty. Name at least one, or leave it out for the default device.")
    return names


def isolated(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return ``fn(*args, **kwargs)`` from a fresh process, which has ended by then, leaks and all.

    Arguments and result are pickled, so a `Buffer` cannot be either. Raises the call's exception, with
    the worker's traceback as its cause, or `WorkerError` if the process dies.
    """
    with Workers() as workers:
        return workers.submit(fn, *args, **kwargs).result()

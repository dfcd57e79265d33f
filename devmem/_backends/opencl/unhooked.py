"""Makes devmem's own PyOpenCL objects, which `install()` must not count as the program's."""

from __future__ import annotations

import inspect
from typing import Any

import pyopencl as cl

_MARK = "_devmem_own"


def _construct(kind: Any, *args: Any) -> Any:
    # Before PyOpenCL 2026.1.3, calling even the real class would run our hook on its `__init__`.
    made = kind.__new__(kind)
    inspect.unwrap(kind.__init__)(made, *args)
    return made


def new_buffer(context: cl.Context, flags: int, nbytes: int, hostbuf: Any = None) -> cl.Buffer:
    buffer: cl.Buffer = _construct(cl._cl.Buffer, context, flags, nbytes, hostbuf)
    return buffer


def new_context(device: cl.Device) -> cl.Context:
    context: cl.Context = _construct(cl._cl.Context, [device])
    return context


def new_queue(context: cl.Context, device: cl.Device) -> cl.CommandQueue:
    return mark_as_devmems(_construct(cl._cl.CommandQueue, context, device))


def mark_as_devmems(queue: cl.CommandQueue) -> cl.CommandQueue:
    vars(queue)[_MARK] = True
    return queue


def is_devmems(queue: cl.CommandQueue) -> bool:
    return _MARK in vars(queue)

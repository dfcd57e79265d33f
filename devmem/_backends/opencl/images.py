"""For `install()`: images over devmem's memory, which is a sub-buffer where a program may expect none."""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from ..._core import holds
from ..patching import patch
from .handles import guard_of
from .proxy import class_proxy
from .unhooked import new_buffer, new_queue

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import ExitStack

_KEEPALIVE = "_devmem_under"
_BUFFER_POSITION = 7  # Among the arguments of `Image`.
_POCL = "Portable Computing Language"
_HOW_ALLOCATED = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.COPY_HOST_PTR
_NO_IMAGE_OVER_SUB_BUFFER = (
    "devmem's pool served this buffer as a sub-buffer, and some drivers make no image over one. Give the "
    "image a cl.Buffer with the ALLOC_HOST_PTR flag, which devmem leaves whole."
)


class _Descriptor(cl.ImageDescriptor):
    """PyOpenCL's own does not say which buffer it was given."""

    given: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "buffer":
            self.given = value


def hook(undo: ExitStack) -> None:
    patch(undo, cl._cl.Image, "__init__", _over_pooled_memory(cl._cl.Image.__init__))
    patch(undo, cl, "ImageDescriptor", class_proxy(cl._cl.ImageDescriptor, _Descriptor))


def buffer_under(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The buffer whose memory an `Image` with these arguments shares, or None."""
    if isinstance(descriptor := kwargs.get("desc"), _Descriptor):
        return descriptor.given
    return args[_BUFFER_POSITION] if len(args) > _BUFFER_POSITION else kwargs.get("buffer")


def _over_pooled_memory(real_init: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Image.__init__`, so that an image over a pooled buffer can be made and keeps its block."""

    @functools.wraps(real_init)
    def init(image: Any, *args: Any, **kwargs: Any) -> None:
        buffer = buffer_under(args, kwargs)
        keepalive = None if (guard := guard_of(buffer)) is None else guard.keepalive
        if keepalive is None:
            real_init(image, *args, **kwargs)
        elif _is_pocl_on_the_cpu(buffer.context):
            alias = _whole_buffer_over(buffer)
            _call_with_buffer(functools.partial(real_init, image), args, kwargs, alias)
            # The driver refers to the alias until the image and its work are gone. The block must stay too.
            holds.add(holds.UntilUnused(keepalive, lambda: alias.reference_count == 1))
        else:
            try:
                real_init(image, *args, **kwargs)
            except cl.LogicError as error:
                if error.code == cl.status_code.INVALID_MEM_OBJECT:
                    error.add_note(_NO_IMAGE_OVER_SUB_BUFFER)
                raise
            image.__dict__[_KEEPALIVE] = keepalive

    return init


def _is_pocl_on_the_cpu(context: cl.Context) -> bool:
    return all(each.platform.name == _POCL and each.type & cl.device_type.CPU for each in context.devices)


def _whole_buffer_over(part: Any) -> cl.Buffer:
    """A second buffer over the memory of `part`, as PoCL makes no image over a sub-buffer.

    On a CPU, PoCL maps a buffer in place and uses USE_HOST_PTR memory in place, so the two stay the same.
    """
    queue = new_queue(part.context, part.context.devices[0])
    # A mapping's address is known at once. Waiting for it could mean waiting for the program's work.
    access: Any = cl.map_flags.READ
    host: Any = cl.enqueue_map_buffer(queue, part, access, 0, part.size, np.dtype("u1"), is_blocking=False)[0]
    memory = (ctypes.c_char * part.size).from_address(host.ctypes.data)
    host.base.release(queue)
    queue.flush()
    return new_buffer(part.context, part.flags & ~_HOW_ALLOCATED | cl.mem_flags.USE_HOST_PTR, 0, memory)


def _call_with_buffer(
    construct: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any], buffer: cl.Buffer
) -> None:
    if (descriptor := kwargs.get("desc")) is not None:
        given, descriptor.buffer = descriptor.given, buffer
        try:
            construct(*args, **kwargs)
        finally:
            descriptor.buffer = given
    elif len(args) > _BUFFER_POSITION:
        construct(*args[:_BUFFER_POSITION], buffer, *args[_BUFFER_POSITION + 1 :], **kwargs)
    else:
        construct(*args, **kwargs | {"buffer": buffer})

"""Finds the context that a program has made for itself, so that devmem's memory can be in it."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

import pyopencl as cl

from .listing import all_devices, root_of
from .observer import native
from .observing import existing

if TYPE_CHECKING:
    from collections.abc import Hashable

_MARK = "_devmem_own"


def own_object_for(queue: cl.CommandQueue) -> cl.CommandQueue:
    """Another Python object for the same queue, which the search for the program's own passes over."""
    ours = cl.CommandQueue.from_int_ptr(queue.int_ptr)
    vars(ours)[_MARK] = True
    return ours


def is_devmems(queue: cl.CommandQueue) -> bool:
    return _MARK in vars(queue)


def programs_own(index: int | None) -> cl.Context | cl.CommandQueue | None:
    """A queue of the program's only context on a device, or on any. Without a queue, the context."""
    contexts, queues = held_by_the_program(index)
    if len(contexts) > 1:
        del contexts, queues
        gc.collect()  # One that the program has dropped may be waiting in a cycle.
        contexts, queues = held_by_the_program(index)
    if len(contexts) != 1:
        return None
    return _best_of(queues) if queues else contexts[0]


def queue_in_place_of(old_context: Hashable, index: int) -> cl.CommandQueue | None:
    """One of the program's queues on a device, if they are all in one context, and that is another.

    Only queues count, as PyOpenCL's caches keep a context's object long after the program has dropped it.
    """
    for _ in range(2):
        queues = held_by_the_program(index)[1]
        contexts = {each.context.int_ptr for each in queues}
        if len(contexts) <= 1:
            return _best_of(queues) if contexts - {old_context} else None
        del queues
        gc.collect()
    return None


def _best_of(queues: list[cl.CommandQueue]) -> cl.CommandQueue:
    queue = min(
        queues, key=lambda each: each.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    return own_object_for(queue)  # Leaving `with queue:` would retire the program's object.


def held_by_the_program(index: int | None) -> tuple[list[cl.Context], list[cl.CommandQueue]]:
    """The contexts and the queues that devmem did not make, on a device or on any."""

    def is_wanted(device: cl.Device) -> bool:
        return index is None or root_of(device) == all_devices()[index]

    contexts: dict[int, cl.Context] = {}
    queues = []
    for each in existing(cl.Context, cl.CommandQueue):
        is_queue = isinstance(each, cl.CommandQueue)
        try:
            context = each.context if is_queue else each
        except cl.Error:  # On Intel's runtime a queue does not keep its context usable.
            continue
        if native.was_made_by_devmem(context.int_ptr) or not any(map(is_wanted, context.devices)):
            continue
        contexts.setdefault(context.int_ptr, context)
        if is_queue and not is_devmems(each) and is_wanted(each.device):
            queues.append(each)
    return list(contexts.values()), queues

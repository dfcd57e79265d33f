"""Puts PyOpenCL under the observer, and gives its errors the reasons for devmem's refusals."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ..._core import log
from ..._core.errors import DevmemError, OutOfMemoryError, ReleasedError
from ..._core.heap import instances
from ..._core.ledger import ledger
from .listing import all_devices
from .observer import books, native

if TYPE_CHECKING:
    from ..._native.allocation import Allocation

buffer_at = cl.Buffer.from_int_ptr  # PyOpenCL's own, which tracking later wraps.
_filters: list[object] = [None]


class _Explained(Exception):
    """One of PyOpenCL's errors, with a message of devmem's in place of the driver's record."""

    __str__ = Exception.__str__

    def __init__(self, *args: object) -> None:
        """`__new__` has stored the message, which the driver's record must not replace."""


class AllocatorOutOfMemoryError(_Explained, OutOfMemoryError, cl.MemoryError):
    """Out of memory in one of PyOpenCL's calls: devmem's error and PyOpenCL's at once."""

    routine = "create_buffer"
    code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE


class FreedBufferError(_Explained, ReleasedError, cl.LogicError):
    """A command would have used a buffer that was freed."""

    routine = "enqueue"
    code = cl.status_code.INVALID_MEM_OBJECT


class WrongContextError(_Explained, DevmemError, cl.LogicError):
    """A command's buffer is in another context than its queue."""

    routine = "enqueue"
    code = cl.status_code.INVALID_CONTEXT


def _new_error(kind: type[cl.Error], *args: object) -> BaseException:
    """A hook can give PyOpenCL only a status code. This runs when PyOpenCL makes its error from that."""
    if (raised := native.take_error()) is not None:
        return raised
    if (fields := native.take_last_refusal()) is not None:
        refusal = books.Refusal(*fields)
        error = (WrongContextError if refusal.misuse == books.OTHER_CONTEXT else FreedBufferError)(
            str(refusal)
        )
        if args and hasattr(args[0], "routine"):  # The driver's record.
            error.routine = args[0].routine()
        return error
    return Exception.__new__(kind, *args)


@functools.cache
def start() -> bool:
    """Says whether the observer sees PyOpenCL's calls."""
    if not (books.start() and native.sees_pyopencl()):
        log.warning(
            "cannot watch OpenCL's calls on this system, so no OpenCL memory is reused. Before you enqueue "
            "work on a buffer anywhere but on its own queue, call its used_on()."
        )
        return False
    cl.Error.__new__ = staticmethod(_new_error)  # type: ignore[assignment]
    books.numbered.append(lambda: [each.int_ptr for each in all_devices()])
    ledger.handle_types |= {cl.MemoryObjectHolder: _under_handle, cl.SVMAllocation: _under_svm}
    for event in existing(cl.UserEvent):
        if event.command_execution_status > cl.command_execution_status.COMPLETE:
            native.add_user_event(event.int_ptr, event.context.int_ptr)
    return True


def _under_handle(handle: Any) -> Allocation | None:
    return native.allocation_under(_address_of(handle, "int_ptr"))


def _under_svm(memory: Any) -> Allocation | None:
    return native.allocation_under(_address_of(memory, "svm_ptr"))


def _address_of(found: Any, attribute: str) -> int:
    """0 for an object whose constructor has not finished, and for a queue whose ``with`` block has ended.

    PyOpenCL shows either only by a warning. The filters for those cover this module alone, and stay in place,
    because `catch_warnings` is not safe beside other threads.
    """
    if warnings.filters[:2] != _filters:
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=__name__)
        warnings.filterwarnings("error", category=cl.CommandQueueUsedAfterExit, module=__name__)
        _filters[:] = warnings.filters[:2]
    try:
        return getattr(found, attribute) or 0
    except (TypeError, cl.CommandQueueUsedAfterExit):
        return 0


def existing(*kinds: type, attribute: str = "int_ptr") -> list[Any]:
    """The program's usable objects of these classes, roughly oldest first."""
    return [each for each in instances(*kinds) if _address_of(each, attribute)]

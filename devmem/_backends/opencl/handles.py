"""Sub-buffers that tell devmem when they die, and how arrays reach them. Run for every array, so compiled."""

from __future__ import annotations

import _thread
import os
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ..._core import capi
from ..._core.gate import gate
from ..._core.places import PACKAGE

if TYPE_CHECKING:
    from ..._core.lease import Lease

_from_address = cl._cl.Buffer.from_int_ptr
_other_threads = _thread._count
_PYOPENCL = (os.path.dirname(cl.__file__), "<pyopencl invoker", "<generated")  # And its generated callers.


def _keep() -> None:
    """Stands in for ``release()`` on a buffer's handle, which the buffer still needs."""


def sub_buffer(lease: Lease, token: object) -> Any:
    block = lease.block
    if block is None or not lease.nbytes:
        return None
    # A sub-buffer costs more than the rest of an allocation, so it stays with its block. Each lease gets
    # a Python object of its own, whose death says that the lease's last holder has gone.
    if block.view is None or block.view[0] != lease.nbytes:
        view = block.segment.memory.get_sub_region(block.offset, lease.nbytes)
        block.view = (lease.nbytes, view.int_ptr, view)
    handle: Any = _from_address(block.view[1])
    holder: Any = [token]
    handle.__dict__ = {
        "_devmem_lease": lease,
        "_devmem_token": holder,
        "release": holder.clear if lease.owner is None else _keep,
    }
    if lease.owner is None and lease.heap.device.has_other_lanes:
        _follow_constructor(lease)
    return handle


def _follow_constructor(lease: Lease) -> None:
    """An allocator is not told the queue of the array that calls it, such as a scan's scratch array."""
    frame = capi.frame_above(0)
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    if frame is not None and frame.f_code.co_filename.startswith(_PYOPENCL):
        _used_on(lease, frame.f_locals.get("queue"), False)


def store_handle(array: Any, handle: Any) -> None:
    """Sets `base_data`. A buffer's views reach its handle through the grip, which `close` empties."""
    lease = getattr(handle, "_devmem_lease", None)
    grip = None if lease is None else lease.grip
    array._devmem = (lease, grip, handle if grip is None else None)
    if lease is not None and array.queue is not None:
        _used_on(lease, array.queue, False)


def read_handle(array: Any) -> Any:
    """Gets `base_data`."""
    lease, grip, handle = array._devmem
    if lease is None:
        return handle
    if gate.forked:
        gate.check_fork()
    if grip is not None:
        handle = grip.handle
        if grip.token is None:
            raise lease.released()
    frame = capi.frame_above(1)
    if frame is None:
        return handle
    code = capi.code_of(frame)
    if grip is None or not _other_threads():
        # The common cases: the constructor, and a generated kernel call, which asserts the array's queue.
        name = code.co_name
        if name == "__init__" or (__debug__ and name.startswith("enqueue_knl") and array.queue is not None):
            return handle
    # Every operation reads this property just before it enqueues, but nothing passes on its queue:
    # not `queue=` on a method, a reduction or a kernel, nor the queue of the other operand.
    if code.co_filename.startswith(_PYOPENCL):
        names: Any = frame.f_locals
        names[id(lease)] = handle  # Held to the end of that call, against a racing close.
        queue = names.get("queue") or getattr(names.get("repr_vec"), "queue", None)
        if queue is not None:
            _used_on(lease, queue, queue is not array.queue)
    return handle


def _used_on(lease: Lease, queue: Any, again: bool) -> None:
    """An array's own queue waits only the first time, or two queues could never overlap."""
    own = lease.lane
    if own is not None and queue is not own.queue and isinstance(queue, cl.CommandQueue):
        lane = lease.heap.device.lane(queue)
        if again or lane not in (lease.others or ()):
            lease.use(lane)

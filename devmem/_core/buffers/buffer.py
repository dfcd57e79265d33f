"""The typed object that users hold."""

from __future__ import annotations

import math
import operator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, SupportsIndex, TypeVar, overload

import numpy as np

from ..._native.buffer import BufferBase, new_buffer
from ..backend import DeviceArray
from ..errors import OutOfMemoryError
from ..ledger import ledger
from ..ordering import queue_uses
from ..pools.pinned import stage
from ..sizes import device_dtype
from . import device_arrays, transfers
from .async_copies import AsyncCopy, Transfer, follow_transfers, follow_transfers_everywhere
from .casting import as_bytes, as_dtype, as_given, is_plain
from .host_buffer import host_array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ..._native.allocation import RevocableHandle
    from ..backend import Region
    from ..contexts.context import Context
    from ..ordering.queues import Queue
    from ..pools.policy import DevicePool
    from ..sizes import Shape
    from .host_buffer import HostBuffer

T = TypeVar("T", bound=np.generic)
T_co = TypeVar("T_co", bound=np.generic, covariant=True)


class Buffer(BufferBase, Generic[T_co]):
    """Typed device memory, owned by whoever closes it: a ``with`` block, a scope, a record or a pool.

    Made by `alloc`, `zeros` and `to_device`. After close, `shape`, `dtype`, `size`, `nbytes`, `label`,
    `context` and `closed` stay readable, and other members raise `ReleasedError`. A buffer that loses
    its last reference while open is reclaimed, with a `ResourceWarning` unless a scope owned it.

    ``buf[i]``, ``buf[a:b]``, `reshape` and `view` give *views*: buffers over the same memory, which own
    nothing and close when their base does.
    """

    __slots__ = ()

    _pool: DevicePool

    def __init__(self) -> None:
        raise TypeError("a Buffer is made by devmem.alloc(), zeros() or to_device().")

    @property
    def dtype(self) -> np.dtype[T_co]:
        """The type of the elements, in native byte order."""
        dtype: np.dtype[T_co] = self._dtype
        return dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def label(self) -> str | None:
        """The name that reports show beside the allocating line."""
        return self._allocation.label

    @property
    def context(self) -> Context:
        """The context that the memory is in."""
        context: Context = self._pool.owner
        return context

    @property
    def queue(self) -> Any:
        """The OpenCL queue or CUDA stream that transfers run on, fixed at allocation."""
        self._check_open()
        return queue_uses.own_queue(self._allocation).handle

    if TYPE_CHECKING:

        @property
        def data(self) -> Any: ...
    else:  # It is compiled, as each launch takes it. It leaves all but the usual case to `_any_data`.
        data = BufferBase._data

    def _any_data(self) -> Any:
        return self._handed_out(self._pool.source.data(self._expose().get(), self._offset, self.nbytes))

    @property
    def array(self) -> Any:
        """A ``cupy.ndarray`` or ``pyopencl.array.Array`` over the same memory.

        After close, a CuPy array keeps the memory and an OpenCL array raises `ReleasedError`. If the
        buffer is dropped while open, the array takes the memory over.
        """
        memory, pool = self._expose(), self._pool
        allocator = pool.owner._allocator(pool, self._allocation.queue)
        return self._handed_out(pool.source.array(memory, self._offset, self.shape, self.dtype, allocator))

    def _handed_out(self, handle: Any) -> Any:
        """On CUDA, streams that become current from now on must wait for the work so far."""
        if (current_queues := self._pool.source.current_queues) is not None:
            current_queues.hand_out(self._allocation)
        return handle

    def _expose(self) -> RevocableHandle:
        """Get ready for work that the program queues by itself: on CUDA, on the current stream."""
        memory, allocation, device = self._handle(), self._allocation, self._pool.source
        allocation.exposed |= not device.is_observed
        if allocation.guards is not None:
            allocation.guards.taken_at = ledger.sites.caller()
        if device.current_queue is not None and device.capture_probe is not None:
            current = device.current_queue(device.index)
            if not allocation.is_only_on(current):
                queue_uses.use(allocation, device.queue())
            if device.capture_probe(device.index, current, True):
                device.keep_for_graphs(allocation)
        if allocation.exposed and allocation.last_transfer:
            follow_transfers_everywhere(allocation)
        return memory

    def _ready(self, queue: Any = None) -> Region:
        """Its bytes, and a queue that is behind all work on them and behind CuPy's current stream."""
        device = self._pool.source
        region = transfers.ready(self, device, None if queue is None else device.queue(queue))
        transfers.before_work(region, device)
        return region

    if TYPE_CHECKING:

        def __getitem__(self, index: SupportsIndex | slice) -> Self: ...
        def reshape(self, shape: Shape) -> Self: ...
        @overload
        def view(self, dtype: type[T] | np.dtype[T]) -> Buffer[T]: ...
        @overload
        def view(self, dtype: DTypeLike) -> Buffer[Any]: ...
        def view(self, dtype: DTypeLike) -> Buffer[Any]: ...
    else:  # These are compiled, as a Python call would cost more than the view.
        __getitem__, reshape, view = BufferBase._rows, BufferBase._reshaped, BufferBase._retyped

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError(
            "a Buffer takes no assignment. Use buf[rows].set(), fill() or copy_from(), or .array."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer of shape () has no rows, and so no len().")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def set(self, host: ArrayLike | HostBuffer[Any], *, start: int | None = None) -> None:
        """Upload `host`, which may be changed as soon as this returns.

        Shapes must match; with `start`, it writes ``len(host)`` rows from that row (else `ValueError`).
        Arrays cast as ``same_kind`` allows (else `TypeError`), Python numbers by value. An integer that does
        not fit raises `OverflowError`.
        """
        self._check_open()
        array = as_dtype(host, self.dtype, self.nbytes if start is None and self.dtype == np.uint8 else None)
        offset, shape = 0, self.shape
        if start is not None:
            offset, shape = self._row_range(start, operator.index(start) + (len(array) if array.ndim else 0))
        if array.shape != shape:
            hint = " Use fill() for one value." if not array.ndim else " Use start= to write some rows."
            raise ValueError(
                f"cannot write shape {array.shape} to a buffer of shape {self.shape}."
                f"{hint if start is None else ''}"
            )
        self._upload(array, offset)

    def _upload(self, array: NDArray[Any], offset: int) -> None:
        if not self._copy_now(array, offset, True):
            transfers.upload(self._ready(), offset, as_bytes(array))

    def get(
        self, *, out: NDArray[Any] | HostBuffer[Any] | None = None, start: int = 0, stop: int | None = None
    ) -> NDArray[T_co]:
        """Download rows `start` to `stop` into a new array, or into `out`, once queued work is done.

        A spilled buffer stays on the host. Raises `ValueError` for rows out of range, or an `out` of another
        shape or dtype.
        """
        self._check_open()
        offset, shape = (0, self.shape) if start == 0 and stop is None else self._row_range(start, stop)
        if out is not None:
            out = host_array(out, "out", shape, self.dtype, written=True, direct=False)
        host = out if out is not None and out.flags.c_contiguous else np.empty(shape, self.dtype)
        if (spilled := self._allocation.host_copy) is not None:
            as_bytes(np.asarray(host))[:] = spilled[self._offset + offset :][: host.nbytes]
        elif not self._copy_now(host, offset, False):
            transfers.download(self._ready(), offset, as_bytes(np.asarray(host)))
            self._allocation.check_guards()
        if out is None or out is host:
            return host
        out[...] = host
        return out

    def set_async(self, host: NDArray[Any] | HostBuffer[Any], *, queue: Any = None) -> Transfer[T_co]:
        """Start an upload, behind the work queued on this buffer. Leave `host` alone until it is done.

        It runs on `queue`, or on the buffer's own. Later uses of this buffer are ordered behind it. Raises
        `ValueError` unless `host` is contiguous and has this buffer's shape and dtype.
        """
        self._check_open()
        array = host_array(host, "host", self.shape, self.dtype, written=False, direct=True)
        target = self._ready(queue)
        running = transfers.start_upload(target, as_bytes(np.asarray(array)), self._stage)
        transfers.after_transfer(target, self._pool.source, has_own_queue=queue is not None)
        return Transfer._over(running, array)

    def get_async(
        self, *, out: NDArray[Any] | HostBuffer[Any] | None = None, queue: Any = None
    ) -> Transfer[T_co]:
        """Start a download into `out` or a new array, as `set_async` does. Read it after `Transfer.wait`.

        Raises `ValueError` unless `out` is writable and contiguous, and has this buffer's shape and dtype.
        """
        self._check_open()
        given = np.empty(self.shape, self.dtype) if out is None else out
        array = host_array(given, "out", self.shape, self.dtype, written=True, direct=True)
        source = self._ready(queue)
        running = transfers.start_download(source, as_bytes(np.asarray(array)), self._stage)
        transfers.after_transfer(source, self._pool.source, has_own_queue=queue is not None)
        return Transfer._over(running, array)

    def _stage(self, nbytes: int) -> NDArray[np.uint8]:
        return stage(self.context._pinned_pool(), nbytes)

    def _row_range(self, start: int, stop: int | None) -> tuple[int, tuple[int, ...]]:
        """The byte offset and the shape of a range of rows."""
        if not self.shape:
            raise ValueError("a buffer of shape () has no rows. Leave out start and stop.")
        rows, *rest = self.shape
        start, stop = operator.index(start), rows if stop is None else operator.index(stop)
        if not 0 <= start <= stop <= rows:
            raise ValueError(f"rows {start} to {stop} are out of range for a buffer of {rows} rows.")
        return start * math.prod(rest) * self.dtype.itemsize, (stop - start, *rest)

    def fill(self, value: Any) -> None:
        """Queue a write of `value` to every element. It is cast as by `set`.

        On CUDA, a dtype of more than 256 bytes may wait for the stream, and is refused during a capture.
        """
        self._check_open()
        item = as_dtype(value, self.dtype)
        if item.ndim:
            raise ValueError(f"fill() takes one value, not shape {item.shape}. Use set() for an array.")
        target = self._ready()
        transfers.fill(target, item.tobytes(), self._pool.source.max_pattern)
        transfers.after_work(target, self._pool.source)

    def copy_from(self, other: Any) -> None:
        """Copy a buffer, a CuPy or PyOpenCL array or a DLPack producer, from any device or back end.

        The copy stays on the device where it can, and the two may overlap. Raises `ValueError` unless the
        shapes and dtypes match.

        It goes through the host between OpenCL contexts or back ends, and for a PyOpenCL array that is not in
        C order. From a DLPack producer other than CuPy or PyTorch it returns only when the copy is done, as
        devmem cannot order that producer's next write.
        """
        self._check_open()
        source = other.get() if _cannot_both_fit(self, other) else _as_source(other)
        if source is None:
            raise TypeError(
                f"copy_from() takes a Buffer or a device array, not {type(other).__name__}. "
                "set() takes host arrays."
            )
        if source.shape != self.shape or source.dtype != self.dtype:
            raise ValueError(f"cannot copy {source.dtype} {source.shape} to {self.dtype} {self.shape}.")
        self._copy(source, other)

    def _copy(self, source: DeviceArray | NDArray[Any], owner: object) -> None:
        """`owner` is what the program gave, which may be all that keeps the source's memory."""
        if isinstance(source, np.ndarray):
            self._upload(np.asarray(source, order="C"), 0)
            return
        target = self._ready()
        with ExitStack() as temporaries:

            def scratch(nbytes: int) -> Region | None:
                try:
                    spare: Buffer[Any] = new_buffer(
                        Buffer, self._pool, nbytes, np.uint8, self._allocation.queue, None
                    )
                except OutOfMemoryError:
                    return None
                return temporaries.enter_context(spare)._ready()

            def enqueue() -> None:
                transfers.copy(target, source.region, scratch)
                transfers.after_work(target, self._pool.source)
                if isinstance(owner, Buffer):
                    transfers.after_work(source.region, owner._pool.source)

            if source.region.allocation is not None or target.queue.is_capturing():
                enqueue()
                return
            # The source's own allocator knows nothing of our queue, so the copy holds the source.
            running = AsyncCopy(target.queue, None, (source.region.handle, owner))
            running.start(enqueue)
            if not source.is_ordered:
                running.wait()

    def used_on(self, queue: Any) -> None:
        """Tell devmem of a queue whose work it cannot see, before that work is enqueued.

        The queue first waits for the buffer's own, and later transfers and reuse wait for both. On OpenCL
        only code that looks OpenCL's functions up by itself needs this, and on CUDA only a stream that is
        never made current. Raises `ValueError` for a queue that cannot reach this memory.
        """
        self._check_open()
        other = self._pool.source.queue(queue)
        self._allocation.exposed |= other.is_observed
        queue_uses.use(self._allocation, other)
        follow_transfers(self._allocation, other)
        queue_uses.follow_seen_work(self._allocation, other)

    def __dlpack_device__(self) -> tuple[int, int]:
        self._check_open()
        return self._pool.source.dlpack_device()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self.__dlpack_device__()
        array = self.array
        consumer = self._pool.source.dlpack_queue(stream)
        if consumer is not None:
            self._allocation.note_switches()
            queue_uses.use(self._allocation, consumer)
            queue_uses.follow_others(self._allocation, consumer)
        return array.__dlpack__(stream=-1, **options)

    def __cupy_get_ndarray__(self) -> Any:
        self.__dlpack_device__()
        return self.array

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Buffer is device memory, which NumPy cannot read. Use get(), or copy_from().")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied. Download it with get(), or use copy_from().")

    def __repr__(self) -> str:
        label = f" {self.label!r}" if self.label else ""
        state = f"{'closed ' if self.closed else ''}Buffer{' view' if self._is_view else ''}"
        where = f"on {self._pool.policy.account.id} from {self._allocation.site}"
        return f"<{state}{label} {self.dtype} {self.shape} {where}>"


def _cannot_both_fit(target: Buffer[Any], source: object) -> bool:
    """In a pool that spills, two buffers may each fit the limit, and not together."""
    pool = target._pool
    if not (pool.spills and isinstance(source, Buffer) and source._pool is pool):
        return False
    return sum(each.nbytes for each in {target._allocation, source._allocation}) > pool.limit


def _as_source(value: object) -> DeviceArray | NDArray[Any] | None:
    """None unless `value` is a buffer or another library's array."""
    if isinstance(value, Buffer):
        return DeviceArray(value._ready(), value.shape, value.dtype)
    return device_arrays.read(value) if device_arrays.is_foreign(value) else None


def _first_queue(new: Buffer[Any]) -> Queue | None:
    """Where to write a new buffer's first content, or None for its own queue.

    Making a plain buffer waits for no queue. Unless the program named one, this must not either.
    """
    return new._pool.source.bypass_queue() if new._allocation.queue is None else None


def make_zeros(pool: DevicePool, shape: Any, dtype: Any, queue: Any, label: str | None) -> Buffer[Any]:
    buffer: Buffer[Any] = new_buffer(Buffer, pool, shape, dtype, queue, label)
    try:
        bypass = _first_queue(buffer)
        transfers.fill(transfers.ready(buffer, buffer._pool.source, bypass), b"\0", 1)
        if bypass is not None:
            queue_uses.follow_seen_work(buffer._allocation, queue_uses.own_queue(buffer._allocation))
    except BaseException:
        buffer.close()
        raise
    return buffer


def _converted(host: Any, dtype: DTypeLike | None) -> DeviceArray | NDArray[Any]:
    """What `to_device` was given, in a form that can be copied byte for byte."""
    source = None if isinstance(host, Buffer) else _as_source(host)
    if isinstance(source, DeviceArray):
        if device_dtype(source.dtype if dtype is None else np.dtype(dtype)) == source.dtype:
            return source
        content = np.empty(source.shape, source.dtype)  # Only the host can convert without a kernel.
        transfers.download(source.region, 0, as_bytes(content))
        source = content
    return as_given(host if source is None else source, dtype)


def make_copy(
    pool: DevicePool, host: Any, dtype: DTypeLike | None, queue: Any, label: str | None
) -> Buffer[Any]:
    source = host if dtype is None and is_plain(host) else _converted(host, dtype)
    buffer: Buffer[Any] = new_buffer(Buffer, pool, source.shape, source.dtype, queue, label)
    try:
        if isinstance(source, np.ndarray) and (bypass := _first_queue(buffer)) is not None:
            target = transfers.ready(buffer, buffer._pool.source, bypass)
            transfers.upload(target, 0, as_bytes(np.asarray(source, order="C")))
        else:
            buffer._copy(source, host)
    except BaseException:
        buffer.close()
        raise
    return buffer

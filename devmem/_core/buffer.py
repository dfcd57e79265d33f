"""The typed object that users hold."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from . import transfers
from .casting import as_bytes, as_dtype, as_given
from .owner import Owner

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from .arena import Arena
    from .context import Context
    from .lease import Grip

T = TypeVar("T", bound=np.generic)
T_co = TypeVar("T_co", bound=np.generic, covariant=True)


class Buffer(Owner, Generic[T_co]):
    """Typed device memory, owned by whoever closes it: a ``with`` block, a scope, a record or a pool.

    Made by `alloc`, `zeros` and `to_device`. After close, `shape`, `dtype`, `size`, `nbytes`, `label`,
    `context` and `closed` stay readable, and other members raise `ReleasedError`. A buffer that loses
    its last reference while open is reclaimed, with a `ResourceWarning` unless a scope owned it.
    """

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("a Buffer is made by devmem.alloc(), zeros() or to_device().")

    @property
    def dtype(self) -> np.dtype[T_co]:
        """The type of the elements, in native byte order."""
        dtype: np.dtype[T_co] = self._dtype
        return dtype

    @property
    def nbytes(self) -> int:
        """The bytes that were asked for."""
        return self._lease.nbytes

    @property
    def label(self) -> str | None:
        """The name that reports show beside the allocating line."""
        return self._lease.label

    @property
    def context(self) -> Context:
        """The context that the memory is in."""
        context: Context = self._arena.context
        return context

    @property
    def closed(self) -> bool:
        """Whether the buffer was closed, by itself or by its scope, pool or context."""
        return self._lease.closed_at is not None or self._lease.owner is None

    @property
    def queue(self) -> Any:
        """The OpenCL queue or CUDA stream that transfers run on, fixed at allocation."""
        return self._lease.check().queue

    @property
    def data(self) -> Any:
        """What a raw kernel takes: a CuPy ``MemoryPointer``, or a ``cl.Buffer`` (None when empty).

        While you hold it, it keeps the memory, also after close.
        """
        return self._expose().handle

    @property
    def array(self) -> Any:
        """A ``cupy.ndarray`` or ``pyopencl.array.Array`` over the same memory.

        After close, a CuPy array keeps the memory and an OpenCL array raises `ReleasedError`. If the
        buffer is dropped while open, the array takes the memory over.
        """
        pinned = self._expose()
        arena, lease = self._arena, self._lease
        allocator = arena.context._allocator(arena, lease.check())
        return lease.heap.device.array(lease.grip or pinned, self.shape, self.dtype, allocator)

    def _expose(self) -> Grip:
        lease = self._lease
        grip = lease.pin()
        lease.exposed = True
        if lease.heap.current_queue is not None:
            lease.use(self._arena.lane(None))
        return grip

    def set(self, host: ArrayLike, *, start: int | None = None) -> None:
        """Upload `host`, which may be changed as soon as this returns.

        Shapes must match; with `start`, it writes ``len(host)`` rows from that row (else `ValueError`).
        Arrays cast as ``same_kind`` allows (else `TypeError`), Python numbers by value.
        """
        self._lease.check()
        array = as_dtype(host, self.dtype)
        offset, shape = 0, self.shape
        if start is not None:
            offset, shape = self._rows(start, operator.index(start) + (len(array) if array.ndim else 0))
        if array.shape != shape:
            hint = " Use fill() for one value." if not array.ndim else " Use start= to write some rows."
            raise ValueError(
                f"cannot write shape {array.shape} to a buffer of shape {self.shape}."
                f"{hint if start is None else ''}"
            )
        transfers.upload(self._lease, offset, as_bytes(array))

    def get(
        self, *, out: NDArray[Any] | None = None, start: int = 0, stop: int | None = None
    ) -> NDArray[T_co]:
        """Download rows `start` to `stop` into a new array, or into `out`, once queued work is done.

        Raises `ValueError` for rows out of range, or an `out` of another shape or dtype.
        """
        self._lease.check()
        offset, shape = (0, self.shape) if start == 0 and stop is None else self._rows(start, stop)
        if out is not None:
            if not isinstance(out, np.ndarray):
                raise TypeError(f"out must be a NumPy array, not {type(out).__name__}.")
            if out.shape != shape or out.dtype != self.dtype or not out.flags.writeable:
                raise ValueError(
                    f"out must be a writable {self.dtype} array of shape {shape}, not a "
                    f"{'' if out.flags.writeable else 'read-only '}{out.dtype} array of shape {out.shape}."
                )
        host = out if out is not None and out.flags.c_contiguous else np.empty(shape, self.dtype)
        transfers.download(self._lease, offset, as_bytes(np.asarray(host)))
        if out is None or out is host:
            return host
        out[...] = host
        return out

    def _rows(self, start: int, stop: int | None) -> tuple[int, tuple[int, ...]]:
        """The byte offset and the shape of a range of rows."""
        if not self.shape:
            raise ValueError("a buffer of shape () has no rows. Leave out start and stop.")
        rows, *rest = self.shape
        start, stop = operator.index(start), rows if stop is None else operator.index(stop)
        if not 0 <= start <= stop <= rows:
            raise ValueError(f"rows {start} to {stop} are out of range for a buffer of {rows} rows.")
        return start * math.prod(rest) * self.dtype.itemsize, (stop - start, *rest)

    def fill(self, value: Any) -> None:
        """Queue a write of `value` to every element. It is cast as by `set`."""
        self._lease.check()
        item = as_dtype(value, self.dtype)
        if item.ndim:
            raise ValueError(f"fill() takes one value, not shape {item.shape}. Use set() for an array.")
        transfers.fill(self._lease, item.tobytes())

    def copy_from(self, other: Buffer[Any]) -> None:
        """Copy a buffer of the same shape and dtype (else `ValueError`) from any device or back end."""
        self._lease.check()
        if not isinstance(other, Buffer):
            raise TypeError(
                f"copy_from() takes a Buffer, not {type(other).__name__}. set() takes host arrays."
            )
        if other.shape != self.shape or other.dtype != self.dtype:
            raise ValueError(f"cannot copy {other.dtype} {other.shape} to {self.dtype} {self.shape}.")
        transfers.copy(self._lease, other._lease)

    def used_on(self, queue: Any) -> None:
        """Call before enqueuing on another queue: it first waits for the buffer's, and reuse waits for both.

        Raises `ValueError` for a queue that cannot reach this memory.
        """
        grip = self._lease.pin()
        grip.lease.use(grip.lease.heap.device.lane(queue))

    def detach(self) -> Self:
        """Take the buffer out of its scope and return it. You now own it."""
        self._lease.check()
        self._lease.move_to(None)
        return self

    def __dlpack_device__(self) -> tuple[int, int]:
        self._lease.check()
        return self._lease.heap.device.dlpack_device()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self.__dlpack_device__()
        array = self.array
        lane = self._lease.heap.device.dlpack_lane(stream)
        if lane is not None:
            self._lease.use(lane)
            for other in list(self._lease.others or ()):
                lane.follow(other)
        return array.__dlpack__(stream=-1, **options)

    def __cupy_get_ndarray__(self) -> Any:
        self.__dlpack_device__()
        return self.array

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Buffer is device memory, which NumPy cannot read. Download it with get().")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied. Download it with get(), or use copy_from().")

    def __repr__(self) -> str:
        label = f" {self.label!r}" if self.label else ""
        state = "closed Buffer" if self.closed else "Buffer"
        lease = self._lease
        return f"<{state}{label} {self.dtype} {self.shape} on {lease.heap.account.id} from {lease.place}>"


def make(arena: Arena, shape: Any, dtype: Any, queue: Any, label: str | None) -> Buffer[Any]:
    buffer: Buffer[Any] = Buffer.__new__(Buffer)
    buffer._open(arena, shape, dtype, queue, label)
    return buffer


def make_zeros(arena: Arena, shape: Any, dtype: Any, queue: Any, label: str | None) -> Buffer[Any]:
    buffer = make(arena, shape, dtype, queue, label)
    try:
        transfers.fill(buffer._lease, b"\0")
    except BaseException:
        buffer.close()
        raise
    return buffer


def make_copy(arena: Arena, host: Any, dtype: DTypeLike | None, queue: Any, label: str | None) -> Buffer[Any]:
    array = as_given(host, dtype)
    buffer = make(arena, array.shape, array.dtype, queue, label)
    try:
        transfers.upload(buffer._lease, 0, as_bytes(array))
    except BaseException:
        buffer.close()
        raise
    return buffer

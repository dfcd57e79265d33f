"""Read-only arrays that are pickled as references to one copy of their data."""

from __future__ import annotations

import mmap
import os
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, SupportsIndex, TypeVar, overload

import numpy as np

from ..._core.errors import ReleasedError
from ..._core.ledger import ledger
from ..._core.weak import live_values
from ..memory_maps import address, bases, evict, file_map, span
from . import shared_files
from .shared_files import Locator

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

T = TypeVar("T", bound=np.generic)


class Reference(NamedTuple):
    """What another process needs to map a share."""

    key: str
    # An empty file that is open for as long as the share is. The data's own file can outlive it.
    ticket: Locator
    data: Locator
    offset: int
    length: int
    place: str


class Mapping(mmap.mmap):
    """Never closed by hand: arrays keep it alive, and it goes with the last of them."""

    reference: Reference
    origin: int


_mappings: weakref.WeakValueDictionary[str, Mapping] = weakref.WeakValueDictionary()


class SharedArray(np.ndarray[Any, np.dtype[Any]]):
    """A read-only array that is pickled by reference, as its views are. Its copies are pickled whole."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return by_reference(self) or np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # The result of arithmetic is not shared, and a reduction must give a scalar.
        return array[()] if not array.ndim else np.asarray(array)


def by_reference(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """How to pickle `array`, if it is a view of a share."""
    mapping = next((each for each in bases(array) if isinstance(each, Mapping)), None)
    if mapping is None or not array.nbytes:
        return None
    return attach, (
        mapping.reference,
        array.shape,
        array.dtype,
        address(array) - mapping.origin,
        array.strides,
    )


def attach(
    reference: Reference, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: tuple[int, ...]
) -> SharedArray:
    _check_open(reference)
    mapping = _mappings.get(reference.key)
    if mapping is None:
        try:
            mapping = _map(reference)
        finally:  # Had the share ended meanwhile, its descriptor's number could be another file's.
            _check_open(reference)
        _mappings[reference.key] = mapping
    return SharedArray(shape, dtype, mapping, offset, strides)


def _check_open(reference: Reference) -> None:
    if not reference.ticket.exists():
        raise ReleasedError(
            f"the array shared at {reference.place} is gone: its `with` block or its process ended, or it is "
            "on another machine. Collect the results inside the block, and copy() what must outlive it."
        )


def _map(reference: Reference) -> Mapping:
    descriptor = reference.data.open()
    try:
        mapping = Mapping(descriptor, reference.length, access=mmap.ACCESS_READ, offset=reference.offset)
    finally:
        os.close(descriptor)
    mapping.reference, mapping.origin = reference, address(mapping)
    return mapping


def evict_shares() -> None:
    """Take the shares that this process maps out of its resident size. They are not its own memory."""
    for mapping in live_values(_mappings):
        evict(mapping, 0, len(mapping))


class Share(Generic[T]):
    """What `share` returns. The data is shared from entering its ``with`` block to leaving it."""

    def __init__(self, array: NDArray[T], place: str) -> None:
        self._array: NDArray[T] | None = array
        self._place = place
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)

    def __enter__(self) -> NDArray[T]:
        # Dropped here, so that the caller can free the original while the block runs.
        array, self._array = self._array, None
        if array is None:
            raise RuntimeError("this share was already entered. Call devmem.share() for each `with` block.")
        _entered.add(self)
        try:
            return self._publish(array)
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def _publish(self, array: NDArray[T]) -> NDArray[T]:
        if not array.nbytes:
            return np.ndarray(array.shape, array.dtype, b"")
        file, first, strides = self._file_for(array)
        low, high = (bound - address(array) for bound in span(array))
        start, stop = (first + low, first + high) if strides == array.strides else (0, array.nbytes)
        start -= start % mmap.ALLOCATIONGRANULARITY
        ticket = Locator.of(self._files.enter_context(shared_files.temporary()))
        reference = Reference(os.urandom(16).hex(), ticket, file, start, stop - start, self._place)
        return attach(reference, array.shape, array.dtype, first - start, strides)

    def _file_for(self, array: NDArray[T]) -> tuple[Locator, int, tuple[int, ...]]:
        """A file with the array's data, the position of its first element there, and its strides."""
        mapped = file_map(array)
        if mapped is not None and mapped.mode == "r" and (file := shared_files.reopen(mapped)):
            self._files.enter_context(file)
            return Locator.of(file), mapped.offset + address(array) - address(mapped), array.strides
        file = self._files.enter_context(shared_files.temporary())
        fortran = array.flags.f_contiguous
        shared_files.write(np.asarray(array.T if fortran else array), file)
        strides, step = [], array.itemsize
        for length in array.shape if fortran else array.shape[::-1]:
            strides.append(step)
            step *= length
        return Locator.of(file), 0, tuple(strides if fortran else strides[::-1])

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _entered.discard(self)
        self._files.close()


# A notebook may enter a share in one cell and keep only the array.
_entered: set[Share[Any]] = set()


@overload
def share(array: NDArray[T]) -> Share[T]: ...
@overload
def share(array: ArrayLike) -> Share[Any]: ...
def share(array: ArrayLike) -> Share[Any]:
    """``with share(array) as shared:`` gives a read-only array that reaches other processes by reference.

    So do its views. The data is copied once into shared memory; a read-only memory map is shared as it
    is. The block owns the right to map it: after the block, arrays that exist stay valid until the last
    one goes, and unpickling raises `ReleasedError`. Raises `OutOfMemoryError` if there is too little
    shared memory, and `TypeError` for Python objects or a masked array.

    Any pickler sends the reference, between one user's processes on one machine. The plain array from
    ``np.asarray(shared)`` goes by reference only through `Workers` and `isolated`. A writable map is copied,
    and so is one whose file was deleted or replaced. On Linux the copy has no name, so no crash can leave it
    behind. Elsewhere it is a file in the temporary folder, which Windows deletes however the process ends.
    """
    if isinstance(array, (str, os.PathLike)):
        raise TypeError(f"share() takes an array, not a path. Pass np.load({str(array)!r}, mmap_mode='r').")
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("share() would lose the mask of a masked array. Share its data and its mask apart.")
    host = np.asarray(array)
    if host.dtype.hasobject:
        raise TypeError(
            f"cannot share this {type(array).__name__}: dtype {host.dtype} holds Python objects, which "
            "belong to one process. Use a numeric dtype."
        )
    return Share(host, str(ledger.sites.caller()))

"""Turns what users pass into host arrays that can be copied byte for byte."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..sizes import device_dtype

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A flat view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def is_plain(host: Any) -> bool:
    """Whether it is a NumPy array of numbers that needs no conversion, except perhaps to C order."""
    return type(host) is np.ndarray and host.dtype.isbuiltin == 1 and host.dtype.kind in "biufc"


def _on_host(host: Any, dtype: DTypeLike | None) -> NDArray[Any]:
    # NumPy would take PyOpenCL's array for a sequence, and fetch it item by item.
    if hasattr(host, "__cuda_array_interface__") or hasattr(host, "with_queue"):
        raise TypeError("this array is on a device. Use copy_from(), or download it with get().")
    return np.asarray(host, dtype)


def as_given(host: Any, dtype: DTypeLike | None) -> NDArray[Any]:
    """`host` in C order and native byte order, converted to `dtype` as NumPy would."""
    array = _on_host(host, dtype)
    return np.asarray(array, device_dtype(array.dtype), order="C")


def as_dtype(host: Any, dtype: np.dtype[Any], raw_bytes: int | None = None) -> NDArray[Any]:
    """`host` in C order as `dtype`. Python numbers go by value, arrays as ``same_kind`` allows.

    No integer is wrapped. `raw_bytes` is the size of the target, if that may have been meant as raw bytes.
    """
    if isinstance(host, (list, tuple, range, int, float, complex)) and not isinstance(host, np.generic):
        if dtype.kind in "biu":
            return _exactly(host, dtype)
        if dtype.kind not in "fc":
            return np.asarray(host, dtype, order="C")
        given = np.asarray(host)
        if np.can_cast(given.dtype, dtype, "same_kind") or all(type(each) is int for each in given.flat):
            return _rounded(host, dtype)
    array = _on_host(host, None)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    can_cast = np.can_cast(array.dtype, dtype, "same_kind")
    if array.nbytes == raw_bytes and array.size != raw_bytes:
        raise (ValueError if can_cast else TypeError)(
            f"cannot write {array.dtype} {array.shape} to a buffer of {raw_bytes:,} {dtype} elements. Pass "
            "the shape and dtype when you allocate: devmem.alloc(host.shape, host.dtype), or "
            "devmem.to_device(host)."
        )
    if not can_cast:
        raise TypeError(f"cannot write {array.dtype} values to a {dtype} buffer. Convert them with astype().")
    _check_integers(array, dtype)
    return np.asarray(array, dtype, order="C")


def _check_integers(array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Raise `OverflowError` if the cast would wrap an integer, or make it infinite."""
    if array.dtype.names and dtype.names:
        for theirs, ours in zip(array.dtype.names, dtype.names, strict=True):
            _check_integers(array[theirs], dtype[ours].base)
    elif array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype, "safe"):
        extremes = [int(array.min()), int(array.max())]
        if dtype.kind in "iu":
            _exactly(extremes, dtype)
        elif dtype == np.float16:
            _rounded(extremes, dtype)


def _rounded(numbers: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return np.asarray(numbers, dtype, order="C")
    except FloatingPointError:
        raise OverflowError(f"a value is too large for a {dtype} buffer.") from None


def _exactly(numbers: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    given = np.asarray(numbers)
    if given.dtype.kind not in "biufO" or (given.dtype.kind == "f" and (given != np.trunc(given)).any()):
        raise TypeError(f"cannot write these {given.dtype} values to a {dtype} buffer without changing them.")
    if given.size:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # Floats may have been rounded from large integers, so those are compared as they were given.
        exact = np.asarray(numbers, object) if given.dtype.kind == "f" else given
        for value in (exact.min(), exact.max()):
            if not low <= int(value) <= high:
                raise OverflowError(f"{value} does not fit a {dtype} buffer, which holds {low} to {high}.")
    return np.asarray(numbers, dtype, order="C")

"""Sizes and shapes as people write them, and the likely cause of an impossible one."""

from __future__ import annotations

import math
import operator
import re
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np

from .errors import InvalidSizeError
from .units import PREFIXES

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike

Shape: TypeAlias = "SupportsIndex | Sequence[SupportsIndex]"
Size: TypeAlias = "SupportsIndex | str"

MAX_BYTES = 1 << 48
_SIZE = re.compile(
    r"(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<percent>%)|(?P<prefix>[kmgtp])(?P<suffix>ib|i|b)?|b|bytes?)?"
)


def parse_size(size: Size, name: str, *, total: int | None = None) -> int:
    """Read the setting called `name` as bytes. A percentage is of `total`, where there is one."""
    nbytes = _parse_text(size, name, total) if isinstance(size, str) else _integer(size, name)
    if not 0 <= nbytes <= MAX_BYTES:
        raise InvalidSizeError(
            f"{name} must be from 0 to 2**48 bytes, not {_number(nbytes)}.{_cause(nbytes)}"
        )
    return nbytes


def read_limit(limit: Size | None, name: str, capacity: int) -> int:
    return capacity if limit is None else parse_size(limit, name, total=capacity)


def _parse_text(text: str, name: str, total: int | None) -> int:
    # Quotes reach us from `set X="2GB"` on Windows and from Docker's env files.
    match = _SIZE.fullmatch(text.strip().strip("'\"").strip().lower()) if len(text) < 100 else None
    if match is None or (match["percent"] and total is None):
        examples = "'512MiB' or '2 GB'" if total is None else "'512MiB', '2 GB' or '50%'"
        raise InvalidSizeError(f"cannot read {name}={text!r} as a size. Write it like {examples}.")
    from fractions import Fraction  # Here, as it is slow to import.

    number = Fraction(match["number"])
    if match["percent"] and total is not None:
        if number > 100:
            raise InvalidSizeError(f"{name}={text!r} is more than the whole device. Use 100% or less.")
        return int(number * total / 100)
    if match["prefix"]:
        base = 1000 if match["suffix"] == "b" else 1024
        return int(number * base ** (PREFIXES.index(match["prefix"]) + 1))
    if number.denominator != 1:
        raise InvalidSizeError(f"{name}={text!r} is not a whole number of bytes. Add a unit, such as GiB.")
    return int(number)


def _integer(value: Any, name: str) -> int:
    if not isinstance(value, (bool, np.bool_)):
        try:
            return operator.index(value)
        except TypeError:
            pass
    hint = " Use // or int() to round it." if isinstance(value, (float, np.floating)) else ""
    raise TypeError(f"{name} must be an integer, not the {type(value).__name__} {value!r}.{hint}")


def _number(value: int) -> str:
    return str(value) if value.bit_length() < 200 else f"(a number of {value.bit_length()} bits)"


def device_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype as a device holds it: in native byte order, and free of Python objects."""
    result = np.dtype(dtype)
    if result.hasobject:
        raise TypeError(f"dtype {result} holds Python objects, which a device cannot. Use a numeric dtype.")
    if not result.itemsize:  # NumPy gives a bare "S" or "U" room for one character.
        result = np.empty(0, result).dtype
    # `isnative` would not do: it overlooks the byte order of a field that is itself an array.
    native = result.newbyteorder("=") if result.kind == "V" or not result.isnative else result
    return result if native == result else native


def layout(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """Check a request and return its shape, dtype and bytes, multiplied as Python integers."""
    element = device_dtype(dtype)
    many = isinstance(shape, (tuple, list, range)) or getattr(shape, "ndim", 0) > 0
    dims = tuple([_integer(dim, "a shape") for dim in (shape if many else (shape,))])
    while element.subdtype is not None:
        dims += element.shape
        element = device_dtype(element.base)
    nbytes = math.prod(dims) * element.itemsize
    absurd = [dim for dim in dims if not 0 <= dim <= MAX_BYTES]
    if absurd or nbytes > MAX_BYTES:
        fault = "a size cannot be negative" if min(dims) < 0 else "that is more than 2**48 bytes"
        cause = _cause(absurd[0]) if absurd else ""
        raise InvalidSizeError(
            f"cannot allocate {' x '.join(map(_number, dims))} {element}: {fault}."
            f"{cause or ' Check how the shape is computed.'}"
        )
    return dims, element, nbytes


def _cause(value: int) -> str:
    """A sentence on how a program comes by this number, if it has a known look."""
    if not -(1 << 63) <= value < 1 << 64:
        return ""
    raw = (value % (1 << 64)).to_bytes(8, "little")
    text = raw.rstrip(b"\0")
    if len(text) >= 7 and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in text):
        shown = text.decode().encode("unicode_escape").decode()
        return (
            f' These bytes read as the text "{shown}", so text was probably read as a number.'
            " Check the format of the file that the size came from."
        )
    signed = int.from_bytes(raw, "little", signed=True)
    # A wrapped 32-bit count, perhaps multiplied by an item size afterwards.
    if -(1 << 36) <= signed <= -(1 << 16):
        seen = f" As a signed number it is {signed}." if signed != value else ""
        return (
            f"{seen} The likely cause is a 32-bit overflow: a product passed 2**31 and wrapped."
            " Multiply Python integers, or pass the shape as a tuple."
        )
    return ""


def at_least(least: int, value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not the {type(value).__name__} {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)

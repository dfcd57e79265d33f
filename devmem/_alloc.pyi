from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from ._core.buffers.buffer import Buffer, T
from ._core.sizes import Shape

@overload
def alloc(shape: Shape, *, queue: Any = None, label: str | None = None) -> Buffer[np.uint8]: ...
@overload
def alloc(
    shape: Shape, dtype: type[T] | np.dtype[T], *, queue: Any = None, label: str | None = None
) -> Buffer[T]: ...
@overload
def alloc(shape: Shape, dtype: DTypeLike, *, queue: Any = None, label: str | None = None) -> Buffer[Any]: ...

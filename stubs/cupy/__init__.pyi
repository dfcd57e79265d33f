# The part of CuPy that devmem calls. CuPy ships no types; tests/test_typing.py checks these with stubtest.
from typing import Any

from cupy import cuda as cuda
from cupy import fft as fft
from cupy.cuda.memory import MemoryPointer, MemoryPool
from cupy.cuda.pinned_memory import PinnedMemoryPool

_core: Any

class ndarray:
    def __new__(cls, *args: Any, **kwargs: Any) -> ndarray: ...
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    data: MemoryPointer
    shape: tuple[int, ...]
    nbytes: int
    dtype: Any
    flags: Any

def ascontiguousarray(a: ndarray, dtype: Any = None) -> ndarray: ...
def from_dlpack(array: Any, *, device: Any = None, copy: bool | None = None) -> ndarray: ...
def get_default_memory_pool() -> MemoryPool: ...
def get_default_pinned_memory_pool() -> PinnedMemoryPool: ...

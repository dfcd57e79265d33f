cimport cython
from cpython.ref cimport PyObject

from .allocation cimport Allocation, RevocableHandle, NativePool
from .block_pool cimport WholeMemory


@cython.no_gc
cdef class BufferBase:
    cdef readonly Allocation _allocation
    cdef readonly object _dtype
    cdef readonly size_t _offset
    cdef readonly bint _is_view
    cdef size_t _nbytes
    cdef object _shape
    cdef RevocableHandle _revocable
    cdef PyObject *_base  # An open view's reference to its base. A raw pointer costs other buffers nothing.
    cdef object __weakref__

    @cython.final
    cdef inline int check_open(self) except -1
    @cython.final
    cdef inline int close_from_caller(self) except -1
    @cython.final
    cdef void _drop_base(self) noexcept
    @cython.final
    cdef inline WholeMemory _observed_memory(self)
    cdef RevocableHandle _fleeting_handle(self)
    cdef tuple _shape_tuple(self)
    cdef BufferBase _view(self, tuple shape, dtype, size_t offset, size_t nbytes)


cpdef BufferBase new_buffer(type kind, NativePool pool, shape, dtype, queue, label)

# cython: nonecheck=True
"""The compiled part of a buffer: reading the request, ``with``, closing, dying, and making views.

A view is a buffer with a base. It shares the base's allocation, and keeps the base alive until it closes.
"""

import math
import operator

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE

from .allocation cimport Allocation, Keepalive, State
from .block_pool cimport Segment, WholeMemory
from .current cimport ScopeEntry, current_entry
from .slots cimport instance_of

from .._core.errors import OutOfMemoryError as _OutOfMemoryError
from .._core.errors import ReleasedError


cdef extern from "light_method.h":
    object light_method(const char *name, object (*function)(object), Py_ssize_t argument_count)


cdef extern from "Python.h":
    PyObject *PyDict_GetItemWithError(dict items, object key) except? NULL


include "layouts.pxi"


cdef object OutOfMemoryError = _OutOfMemoryError
cdef str USE_ARRAY = "A buffer takes one row, or a slice of rows with step 1. For other indexing, use .array."


@cython.nonecheck(False)
cpdef BufferBase new_buffer(type kind, NativePool pool, shape, dtype, queue, label):
    """An open buffer of the class `kind`, owned by the current scope if there is one."""
    cdef _NumberType number = _number_type(dtype)
    cdef long long count = _element_count(shape)
    if number is not None and count >= 0 and (label is None or type(label) is str):
        return _open_buffer(kind, pool, shape, number.dtype, count * number.itemsize, queue, label)
    return _open_unusual(kind, pool, shape, dtype, queue, label)


cdef BufferBase _open_unusual(type kind, NativePool pool, shape, dtype, queue, label):
    shape, dtype, nbytes = pool.policy.layout(shape, dtype)
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label must be a string, not {type(label).__name__}.")
    label = None if label is None else str.__str__(label)
    return _open_buffer(kind, pool, shape, dtype, nbytes, queue, label)


@cython.nonecheck(False)
cdef inline BufferBase _open_buffer(type kind, NativePool pool, shape, dtype, size_t nbytes, queue, label):
    cdef ScopeEntry entry = current_entry()
    cdef BufferBase buffer = <BufferBase>instance_of(kind, ())
    buffer._shape, buffer._dtype, buffer._nbytes = shape, dtype, nbytes
    buffer._allocation = pool.request(nbytes, queue, pool.process.sites.caller(), label, State.OPEN)
    pool.serve(buffer._allocation, OutOfMemoryError)
    if entry is not None:
        buffer._allocation.move_to(entry)
    if buffer._allocation.guards is not None:
        buffer._allocation.guards.describe(buffer._shape_tuple(), dtype)
    return buffer


cdef object _enter(buffer):
    (<BufferBase?>buffer).check_open()
    return buffer


cdef object _exit(buffer):
    (<BufferBase?>buffer).close_from_caller()


cdef _closed_view_error(Allocation allocation):
    site = allocation.site
    return ReleasedError(f"this view of the buffer allocated at {site} was closed. Make a new view.")


cdef int _raise_damage(Allocation allocation) except -1:
    if allocation.state == State.OPEN:  # Only a view was closed.
        return allocation.check_guards()
    allocation.guards.raise_damage()
    return 0


@cython.no_gc
cdef class BufferBase:
    """`_offset` and `_nbytes` say which bytes of the allocation it covers."""

    __enter__ = light_method("__enter__", _enter, 0)
    __exit__ = light_method("__exit__", _exit, 3)

    def __dealloc__(self):
        if self._is_view:
            self._drop_base()
        elif self._allocation is not None:
            # If an array shares the handle, the memory is the array's from here on. If not, it is freed.
            self._revocable = None
            if self._allocation.state == State.OPEN:
                self._allocation.owner_died()

    @cython.final
    cdef void _drop_base(self) noexcept:
        cdef PyObject *base = self._base
        self._base = NULL
        Py_XDECREF(base)

    @property
    def shape(self):
        """The length of each dimension."""
        return self._shape_tuple()

    cdef tuple _shape_tuple(self):
        if type(self._shape) is not tuple:  # `alloc(n)` leaves this for later, as most callers never ask.
            self._shape = (self._shape,)
        return <tuple>self._shape

    @property
    def nbytes(self):
        """The bytes that were asked for, or that a view covers."""
        return self._nbytes

    @property
    def closed(self):
        """Whether it was closed: by itself, by its scope, pool or context, or as a view of one that was."""
        return self._allocation.state != State.OPEN or (self._is_view and self._base == NULL)

    def close(self):
        """Return the memory to its pool, without waiting for the device. Closing twice does nothing.

        Handles, NumPy arrays and CuPy arrays taken earlier keep the memory, as *retained*, until the last
        one goes. OpenCL arrays raise `ReleasedError` from now on. Closing a view closes only that view.
        """
        self.close_from_caller()

    @cython.final
    cdef inline int close_from_caller(self) except -1:
        if self._is_view:
            self._drop_base()
        else:
            self._allocation.close(self._allocation.pool.process.sites.caller())
        if self._allocation.guards is not None:
            _raise_damage(self._allocation)

    def detach(self):
        """Take the buffer out of its scope and return it. You now own it.

        For a view it takes the base out, whose memory then goes with the last reference to either.
        """
        self.check_open()
        if not self._is_view:
            self._allocation.move_to(None)
        elif self._allocation.scope is not None:
            self._allocation.leave_to_views()
        return self

    def _check_open(self):
        self.check_open()

    @cython.final
    cdef inline int check_open(self) except -1:
        if self._is_view and self._base == NULL:
            raise _closed_view_error(self._allocation)
        if self._allocation.state != State.OPEN or self._allocation.pool.process.forked:
            self._allocation.check_open()  # It raises. Testing first saves a call into another module.
        return 0

    @property
    def _pool(self):
        return self._allocation.pool

    def _handle(self):
        """The revocable handle. The buffer keeps it, as a kernel does not keep its arguments alive."""
        cdef Keepalive keepalive
        self.check_open()
        cdef BufferBase owner = <BufferBase>self._base if self._is_view else self
        if owner._allocation.pool.spills:
            return owner._fleeting_handle()
        if owner._revocable is None:
            keepalive = owner._allocation.keepalive()
            handle = owner._allocation.pool.wrap(owner._allocation, keepalive)
            owner._revocable = owner._allocation.revocable(handle)
        return owner._revocable

    cdef RevocableHandle _fleeting_handle(self):
        """In a pool that spills the buffer keeps none, as any handle holds the memory on the device."""
        cdef Allocation allocation = self._allocation
        cdef Keepalive keepalive = allocation.begin_use()
        if allocation.guards is not None:  # They are new each time that it comes back.
            allocation.guards.describe(self._shape_tuple(), self._dtype)
        return allocation.revocable(allocation.pool.wrap(allocation, keepalive))

    @property
    def _data(self):
        """What a raw kernel takes: a CuPy ``MemoryPointer``, or a ``cl.Buffer`` (None when empty).

        While you hold it, it keeps the memory, also after close. On OpenCL it raises `ValueError` for a view
        whose start is not aligned.
        """
        cdef WholeMemory memory = self._observed_memory()
        if memory is not None and self._nbytes == self._allocation.nbytes:
            return memory.handle(self._allocation)
        return self._any_data()

    def _copy_now(self, host, size_t offset, bint is_upload):
        """Copy to or from a host array in C order, if that needs no Python. Says whether it did."""
        cdef Py_buffer view
        cdef WholeMemory memory = self._observed_memory()
        if memory is None or not self._allocation.free_list.reusable:
            return False
        keepalive = self._allocation.keepalive()  # Another thread may close the buffer meanwhile.
        PyObject_GetBuffer(host, &view, PyBUF_C_CONTIGUOUS | (0 if is_upload else PyBUF_WRITABLE))
        try:
            return memory.copy_now(self._allocation, view.buf, self._offset + offset, view.len, is_upload)
        finally:
            PyBuffer_Release(&view)

    @cython.final
    cdef inline WholeMemory _observed_memory(self):
        """The memory of an open buffer, if the observer orders all its work, and it has no guards and stays."""
        cdef Allocation allocation = self._allocation
        self.check_open()
        if not allocation.pool.is_observed or allocation.exposed or allocation.guards is not None:
            return None
        if allocation.block == NULL or allocation.pool.spills:
            return None
        return <WholeMemory>(<Segment>allocation.block.segment).memory

    def _rows(self, index):
        """A view of one row, or of a slice of rows."""
        cdef Py_ssize_t start, stop, step, count
        cdef tuple shape = self._shape_tuple()
        self.check_open()
        if not shape:
            raise IndexError("a buffer of shape () has no rows. Use .array or get().")
        cdef Py_ssize_t rows = shape[0]
        cdef size_t row_bytes = self._nbytes // rows if rows else 0
        if type(index) is slice:
            PySlice_Unpack(index, &start, &stop, &step)
            if step != 1:
                raise ValueError(f"cannot take rows with step {step}. {USE_ARRAY}")
            count = PySlice_AdjustIndices(rows, &start, &stop, 1)
            shape = (count,) + shape[1:] if len(shape) > 1 else (count,)
            return self._view(shape, self._dtype, start * row_bytes, count * row_bytes)
        if type(index) is not int:
            if isinstance(index, (bool, np.bool_)) or not hasattr(index, "__index__") or np.ndim(index):
                raise TypeError(f"cannot index with a {type(index).__name__}. {USE_ARRAY}")
            index = operator.index(index)
        if not -rows <= index < rows:
            raise IndexError(f"row {index} is out of range for a buffer of {rows} rows.")
        return self._view(shape[1:], self._dtype, <size_t>(index % rows) * row_bytes, row_bytes)

    def _reshaped(self, shape):
        """A view of the same elements in another shape, of which one length may be -1.

        Raises `ValueError` if the number of elements differs.
        """
        return self._view(_reshape(self._shape_tuple(), shape), self._dtype, 0, self._nbytes)

    def _retyped(self, dtype):
        """A view of the same bytes as another dtype. As in NumPy, the length of the last axis changes.

        Raises `ValueError` if that axis does not divide into the new items.
        """
        cdef _NumberType number = _number_type(dtype)
        cdef size_t itemsize
        if number is not None:
            element, itemsize = number.dtype, number.itemsize
        else:
            _, element, itemsize = self._pool.policy.layout((), dtype)
            if element != np.dtype(dtype):
                raise ValueError(f"cannot view a buffer as {np.dtype(dtype)}. Use {element}, and reshape().")
        shape = _retype(self._shape_tuple(), self._dtype, element, self._dtype.itemsize, itemsize)
        return self._view(shape, element, 0, self._nbytes)

    cdef BufferBase _view(self, tuple shape, dtype, size_t offset, size_t nbytes):
        cdef BufferBase view = <BufferBase>instance_of(type(self), ())
        # Checked after making the view, which can start a collection and so let another thread in.
        self.check_open()
        view._is_view, view._base = True, self._base if self._is_view else <PyObject *>self
        Py_INCREF(<object>view._base)
        view._allocation, view._shape, view._dtype = self._allocation, shape, dtype
        view._offset, view._nbytes = self._offset + offset, nbytes
        return view

"""Finds the queue that a PyOpenCL operation is about to use, from the variables of its Python frames.

PyOpenCL tells neither an array nor an allocator which queue an operation runs on: not ``queue=`` on a
method, a kernel or a generator, nor the queue of the other operand. But every operation reads its arrays'
``base_data`` just before it enqueues, and by then one of its frames holds the queue. Variables are told
by their type and never by their name, so PyOpenCL may rename them. The frames are only read.
"""

import os

import pyopencl as cl
import pyopencl.array

from cpython.object cimport Py_TYPE, PyTypeObject


cdef extern from "Python.h":
    bint PyType_IsSubtype(PyTypeObject *kind, PyTypeObject *base)


cdef object CommandQueue = cl.CommandQueue
cdef object Array = pyopencl.array.Array
cdef tuple GENERATED = ("<pyopencl", "<generated")  # The file names of the code that calls kernels.
cdef tuple PYOPENCL = (*GENERATED, os.path.dirname(cl.__file__) + os.sep)


cdef inline bint _is_a(value, kind) noexcept:
    """Unlike `isinstance`, it never asks the value for its ``__class__``, which could run a user's code."""
    return PyType_IsSubtype(Py_TYPE(value), <PyTypeObject *>kind)


cdef bint is_pyopencl(frame) except -1:
    return frame is not None and (<str>frame.f_code.co_filename).startswith(PYOPENCL)


cdef bint checks_queues(frame) except -1:
    """Whether it is a generated kernel call that asserts that its queue is each array's own.

    Then the array tells the queue, and no search is needed. That assertion is the only place where such a
    call reads ``.queue``, so without it, as under ``python -O``, the answer is no.
    """
    code = frame.f_code
    return (<str>code.co_filename).startswith(GENERATED) and "queue" in <tuple>code.co_names


cdef list queues_in_use(frame):
    """The queues in the nearest PyOpenCL frame that has any. With none, those of the arrays on the way."""
    cdef list found = [], of_arrays = [], values
    while is_pyopencl(frame):
        values = list(frame.f_locals.values())
        for value in values:
            if _is_a(value, CommandQueue):
                _add(found, value)
        if not found:
            _look_deeper(values, found, of_arrays)
        if found:
            return found
        frame = frame.f_back
    return of_arrays


cdef int _look_deeper(list values, list found, list of_arrays) except -1:
    """Look in arrays, and in containers such as ``*args`` and ``**kwargs``."""
    for value in values:
        if type(value) is dict:
            parts = list((<dict>value).values())
        else:
            parts = value if type(value) is tuple or type(value) is list else (value,)
        for part in parts:
            if _is_a(part, CommandQueue):
                _add(found, part)
            elif _is_a(part, Array) and (queue := getattr(part, "queue", None)) is not None:
                _add(of_arrays, queue)
    return 0


cdef inline int _add(list queues, queue) except -1:
    for each in queues:
        if each is queue:
            return 0
    queues.append(queue)
    return 0

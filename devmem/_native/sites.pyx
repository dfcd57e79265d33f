"""Finds the source line that called devmem, at the cost of one frame and one cache slot."""

import os
import sys
from contextlib import suppress

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, PyObject


cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject *PyEval_GetFrame()
    PyObject *PyFrame_GetCode "(PyObject *)PyFrame_GetCode"(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    PyObject *PyList_GET_ITEM(PyObject *items, Py_ssize_t index)


cdef enum:
    SLOTS = 4096


def describe(file, line, function):
    """Write ``file:line in function``, relative to the working directory where that is shorter."""
    with suppress(OSError):  # The working directory was deleted.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line} in {function}"


@cython.final
@cython.no_gc
cdef class CallSite:
    """One call in the source. It keeps the code object, and never the frame with its variables.

    `key` is the file, line and function, which all the calls on one line share.
    """

    def __str__(self):
        return describe(*self.key)


cdef inline PyObject *_code_of(PyFrameObject *frame) noexcept:
    cdef PyObject *code = PyFrame_GetCode(frame)
    Py_DECREF(<object>code)  # The frame keeps it alive.
    return code


cdef inline bint _is_at(CallSite site, PyObject *code, int offset) noexcept:
    return <PyObject *>site.code == code and site.offset == offset


cdef inline size_t _slot(PyObject *code, int offset) noexcept:
    return ((<size_t>code >> 4) + offset) % SLOTS


@cython.final
cdef class SiteFinder:
    """`origin_of(file)` says whose code a file is."""

    def __init__(self, origin_of):
        self._origin_of = origin_of
        self._unknown = CallSite()
        self._unknown.key = ("<unknown>", 0, "<unknown>")
        self._cache = [self._unknown] * SLOTS

    cpdef CallSite caller(self):
        """The nearest line outside devmem."""
        cdef PyFrameObject *frame = PyEval_GetFrame()
        if frame == NULL:  # Called from C, with no Python code above.
            return self._unknown
        cdef PyObject *code = _code_of(frame)
        cdef int offset = PyFrame_GetLasti(frame)
        cdef PyObject *site = PyList_GET_ITEM(<PyObject *>self._cache, _slot(code, offset))
        if _is_at(<CallSite>site, code, offset) and (<CallSite>site).origin != Origin.DEVMEM:
            return <CallSite>site
        return self._search(Origin.PLUMBING)

    cpdef CallSite user(self):
        """The nearest line outside the standard library and installed packages, or else the next best."""
        return self._search(Origin.USER)

    def other_threads(self):
        """The calls that each other thread is in, innermost first, by the thread's id. It keeps no frame."""
        cdef dict threads = sys._current_frames()
        threads.pop(<unsigned long>PyThread_get_thread_ident(), None)
        for thread, frame in threads.items():
            threads[thread] = calls = []
            while frame is not None:
                calls.append(self.site_of(frame))
                frame = frame_below(frame)
        return threads

    cdef CallSite site_of(self, frame):
        cdef PyObject *code = _code_of(<PyFrameObject *>frame)
        cdef int offset = PyFrame_GetLasti(<PyFrameObject *>frame)
        cdef CallSite site = <CallSite>PyList_GET_ITEM(<PyObject *>self._cache, _slot(code, offset))
        if not _is_at(site, code, offset):
            site = CallSite()
            site.code, site.offset = <object>code, offset
            site.key = (site.code.co_filename, frame.f_lineno or 0, site.code.co_name)
            site.origin = self._origin_of(site.key[0])
            self._cache[_slot(code, offset)] = site
        return site

    cdef CallSite _search(self, int wanted):
        cdef CallSite site, best = self._unknown
        frame = calling_frame()
        while frame is not None:
            site = self.site_of(frame)
            if site.origin >= wanted:
                return site
            if site.origin > best.origin:
                best = site
            frame = frame_below(frame)
        return best

"""Finds the source line that called devmem, at the cost of one cache slot for each frame on the way."""

import os
import sys
from contextlib import suppress

cimport cython


cdef extern from "frames.h":
    ctypedef struct PyFrameObject
    size_t instruction_of(PyFrameObject *frame)


cdef extern from "Python.h":
    ctypedef struct PyCodeObject
    object PyFrame_GetCode "(PyObject *)PyFrame_GetCode"(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    int PyCode_Addr2Line(PyCodeObject *code, int offset)


def printable(str text not None):
    """Users' text with line breaks and terminal controls written as escapes."""
    if text.isprintable():
        return text
    return "".join([each if each.isprintable() else each.encode("unicode_escape").decode() for each in text])


def in_full(file, line, function):
    """Write ``file:line in function``. A place with no function, such as a C library, is only its file."""
    return printable(f"{file}:{line} in {function}" if function else file)


def describe(file, line=0, function=""):
    """As `in_full`, relative to the working directory where that is shorter."""
    with suppress(OSError):  # The working directory was deleted.
        file = file.removeprefix(os.getcwd() + os.sep)
    return in_full(file, line, function)


cdef dict _positions_by_thread(only):
    """For each running call, its code, its offset there and the address of its instruction."""
    cdef dict positions = {}
    cdef PyFrameObject *running
    for thread, frame in sys._current_frames().items():
        if only is None or thread == only:
            positions[thread] = calls = []
            while frame is not None:
                running = <PyFrameObject *>frame
                calls.append((PyFrame_GetCode(running), PyFrame_GetLasti(running), instruction_of(running)))
                frame = frame_below(frame)
    return positions


@cython.final
@cython.no_gc
cdef class CallSite:
    """One call in the source. It keeps the code object, and never the frame with its variables.

    `key` is the file, line and function, which all the calls on one line share. `number` stands for that key
    where no Python object can be kept.
    """

    def __str__(self):
        return describe(*self.key)


@cython.final
cdef class SiteFinder:
    """`origin_of(file)` says whose code a file is."""

    def __init__(self, origin_of):
        self._origin_of = origin_of
        self._unknown = CallSite()
        self._unknown.key, self._unknown.number = ("<unknown>", 0, "<unknown>"), 0
        self._cache = [self._unknown] * SLOTS
        self._keys, self._numbers = [self._unknown.key], {}

    cpdef CallSite caller(self):
        """The nearest line outside devmem."""
        return self._search(Origin.PLUMBING)

    cpdef CallSite user(self, list calls=None):
        """The nearest line outside the standard library and installed packages, or else the next best.

        It looks in `calls`, innermost first, or else in this thread's stack.
        """
        if calls is None:
            return self._search(Origin.USER)
        cdef CallSite site, best = self._unknown
        for site in calls:
            if site.origin > best.origin:
                best = site
        return best

    def site_at(self, tuple key not None):
        """A site for a line that was read earlier, and whose code is not known."""
        return self._new_site(key)

    def site_in(self, frame, line):
        """A site for a frame of a traceback, which may have gone on from that line since."""
        code = frame.f_code
        cdef CallSite site = self._new_site((code.co_filename, line or 0, code.co_name))
        site.code, site.offset = code, frame.f_lasti
        return site

    def place(self, str name not None):
        """A site that is no line of Python, such as a C library's file."""
        cdef CallSite site = self._new_site((name, 0, ""))
        site.origin = Origin.LIBRARY
        return site

    def key_of(self, int number):
        return self._keys[number]

    cdef CallSite _new_site(self, tuple key):
        cdef CallSite site = CallSite()
        site.key, site.origin = key, self._origin_of(key[0])
        site.number = self._numbers.setdefault(key, len(self._keys))
        if site.number == len(self._keys):
            self._keys.append(key)
        return site

    def threads(self, only=None):
        """The calls that each thread is in, innermost first, by the thread's id. `only` picks one id.

        A frame that is held while its function returns keeps that function's arrays alive. Other threads can
        run wherever Python does, so this runs none, not even a finalizer, until it has let go of the frames.
        """
        cdef bint collecting = PyGC_Disable()
        try:
            positions = _positions_by_thread(only)
        finally:
            if collecting:
                PyGC_Enable()
        return {
            thread: [self._site_in_code(code, offset, instruction) for code, offset, instruction in calls]
            for thread, calls in positions.items()
        }

    cdef CallSite site_of(self, frame):
        """Where one of this thread's frames is now."""
        cdef PyFrameObject *running = <PyFrameObject *>frame
        code = PyFrame_GetCode(running)
        return self._site_in_code(code, PyFrame_GetLasti(running), instruction_of(running))

    cdef CallSite _site_in_code(self, code, int offset, size_t instruction):
        cdef CallSite site = self.cached(instruction)
        if site is None:
            line = max(PyCode_Addr2Line(<PyCodeObject *>code, offset), 0)
            site = self._new_site((code.co_filename, line, code.co_name))
            site.code, site.offset, site.instruction = code, offset, instruction
            self._cache[slot_of(instruction)] = site
        return site

    cdef CallSite _search(self, int wanted):
        """Frame objects are slow to make, so this does without them while each call is in the cache."""
        cdef CallSite site
        cdef FrameCursor frame = own_frames()
        while not frame.at_end():
            site = self.cached(frame.instruction())
            if site is None:
                break
            if site.origin >= wanted:
                return site
            frame.advance()
        return self._search_frame_objects(wanted)

    cdef CallSite _search_frame_objects(self, int wanted):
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

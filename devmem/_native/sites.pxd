cimport cython
from cpython.ref cimport PyObject


# Every compiled module that allocates imports this file, directly or not.
cdef extern from "refcount.h":
    pass


cdef extern from *:
    """
    static inline PyObject *devmem_calling_frame(void) {
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        return Py_NewRef(frame ? frame : Py_None);
    }

    static inline PyObject *devmem_frame_below(PyObject *frame) {
        PyObject *below = (PyObject *)PyFrame_GetBack((PyFrameObject *)frame);
        return below || PyErr_Occurred() ? below : Py_NewRef(Py_None);
    }
    """
    # The innermost Python frame, and a frame's caller. Each gives None where there is none.
    object calling_frame "devmem_calling_frame"()
    object frame_below "devmem_frame_below"(frame)


cdef extern from "instruction.h":
    size_t calling_instruction()
    PyObject *item_at "PyList_GET_ITEM"(PyObject *items, Py_ssize_t index)


cdef enum:
    SLOTS = 4096


cpdef enum Origin:
    # Whose code a file is, from the least to the most telling.
    DEVMEM
    PLUMBING  # The standard library, CuPy and PyOpenCL.
    LIBRARY
    USER


@cython.final
@cython.no_gc
cdef class CallSite:
    cdef readonly object code
    cdef readonly int offset, origin
    cdef readonly tuple key
    cdef size_t instruction
    cdef object totals  # The SiteTotals of the last allocation made here.


@cython.final
cdef class SiteFinder:
    cdef object _origin_of
    cdef list _cache
    cdef CallSite _unknown
    cpdef CallSite caller(self)
    cpdef CallSite user(self)
    cdef CallSite site_of(self, frame)
    cdef CallSite _search(self, int wanted)


cdef inline size_t slot_of(size_t instruction) noexcept:
    return instruction // 2 % SLOTS  # An instruction has two bytes.


cdef inline CallSite calling_site(SiteFinder sites):
    """`sites.caller()`, which other modules can inline."""
    cdef size_t instruction = calling_instruction()
    cdef PyObject *site = item_at(<PyObject *>sites._cache, slot_of(instruction))
    if (<CallSite>site).instruction == instruction and (<CallSite>site).origin != Origin.DEVMEM:
        return <CallSite>site
    return sites._search(Origin.PLUMBING)

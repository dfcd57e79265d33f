cimport cython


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


cdef extern from "Python.h":
    # For code that makes objects where no finalizer may run. Each says whether the collector was on.
    bint PyGC_Disable()
    bint PyGC_Enable()


cdef extern from "frames.h":
    cdef cppclass FrameCursor:
        bint at_end()
        void advance()
        size_t instruction()
        void *code()

    FrameCursor own_frames()


cdef enum:
    SLOTS = 4096


cdef inline size_t slot_of(size_t instruction) noexcept:
    return instruction // 2 % SLOTS  # An instruction has two bytes.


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
    cdef readonly object number
    cdef readonly tuple key
    cdef size_t instruction
    cdef object totals  # The SiteTotals of the last allocation made here.


@cython.final
cdef class SiteFinder:
    cdef object _origin_of
    cdef list _cache, _keys
    cdef dict _numbers
    cdef CallSite _unknown
    cpdef CallSite caller(self)
    cpdef CallSite user(self, list calls=*)
    cdef CallSite _new_site(self, tuple key)
    cdef CallSite site_of(self, frame)
    cdef CallSite _site_in_code(self, code, int offset, size_t instruction)
    cdef CallSite _search(self, int wanted)
    cdef CallSite _search_frame_objects(self, int wanted)

    cdef inline CallSite cached(self, size_t instruction):
        """The site of an instruction, or None if it is not in the cache."""
        cdef CallSite site = <CallSite>self._cache[slot_of(instruction)]
        return site if site.instruction == instruction else None

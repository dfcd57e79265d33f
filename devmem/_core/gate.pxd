cimport cython


@cython.final
cdef class Gate:
    cdef public bint busy, forked, driver_loaded
    cdef public object repair, chores, entered
    cdef object _entries, _lock

    cpdef submit(self, entry, bint wait)
    cdef _open(self)
    cdef _catch_up(self)

cimport cython

from .allocation cimport AllocationList


@cython.final
cdef class ScopeEntry(AllocationList):
    cdef readonly ScopeEntry parent
    cdef readonly dict resources, by_value
    cdef public bint open
    cdef unsigned long _thread
    cdef object _task
    cpdef ScopeEntry nearest_open(self)


cpdef ScopeEntry current_entry()

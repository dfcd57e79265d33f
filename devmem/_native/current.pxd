cimport cython

from .allocation cimport AllocationList, NativePool


@cython.final
cdef class Routes:
    cdef NativePool _default, _last
    cdef size_t _last_queue_id
    cdef dict _by_queue
    cdef object _entered, _search
    cpdef NativePool pool_for(self, queue)
    cdef NativePool _search_and_remember(self, queue)


@cython.final
cdef class ScopeEntry(AllocationList):
    cdef readonly ScopeEntry parent
    cdef readonly dict resources, by_value
    cdef public bint open
    cdef unsigned long _thread
    cdef object _task
    cpdef ScopeEntry nearest_open(self)


cpdef ScopeEntry current_entry()

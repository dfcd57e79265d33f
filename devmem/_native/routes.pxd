cimport cython

from .allocation cimport NativePool


@cython.final
cdef class Routes:
    cdef NativePool _default, _last
    cdef size_t _last_queue_id
    cdef dict _by_queue
    cdef object _entered, _search
    cpdef NativePool pool_for(self, queue)
    cdef NativePool _search_and_remember(self, queue)

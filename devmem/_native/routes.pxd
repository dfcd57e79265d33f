cimport cython

from .allocation cimport TrackedPool


@cython.final
cdef class Routes:
    cdef TrackedPool _default, _last
    cdef size_t _last_queue_id
    cdef dict _by_queue
    cdef object _entered, _search
    cpdef TrackedPool pool_for(self, queue)
    cdef TrackedPool _search_and_remember(self, queue)

cdef bint is_pyopencl(frame) except -1
cdef bint checks_queues(frame) except -1
cdef list queues_in_use(frame)

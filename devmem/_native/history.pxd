cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cdef struct Stretch:
    int64_t start  # The time of its first step.
    int64_t low_count, low_bytes, high_bytes


@cython.final
@cython.no_gc
cdef class History:
    cdef readonly int64_t steps, stride, first, last
    cdef vector[Stretch] parts
    cpdef void add(self, int64_t moment, int64_t count, int64_t nbytes) noexcept
    cpdef bint has_risen(self) noexcept

    cdef inline void note_high(self, int64_t nbytes) noexcept:
        cdef Stretch *latest = &self.parts.back()
        latest.high_bytes = max(latest.high_bytes, nbytes)

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .linked_list cimport Link


@cython.no_gc
cdef class Tally:
    cdef readonly int64_t count, nbytes
    cdef int64_t retained_count, retained_bytes
    cdef int64_t spilled_count, spilled_bytes  # They are part of `count` and `nbytes`, but of no peak.
    cdef int64_t saved_at
    cdef Link tally_link


cdef struct Share:
    PyObject *tally
    int64_t count, nbytes, retained_count, retained_bytes


@cython.final
@cython.no_gc
cdef class Peaks:
    cdef int64_t clock  # It ticks at each new peak.
    cdef int64_t lowest  # No open peak is lower.
    cdef Link open, tallies
    cdef void add(self, Tally tally) noexcept
    cdef void save(self, Tally tally) noexcept
    cdef void raise_to(self, int64_t total) noexcept

    cdef inline void before_change(self, Tally tally) noexcept:
        if tally.saved_at != self.clock:
            self.save(tally)

    cdef inline void after_rise(self, int64_t total) noexcept:
        if total > self.lowest:
            self.raise_to(total)


@cython.final
@cython.no_gc
cdef class Peak:
    cdef readonly int64_t nbytes
    cdef Peaks peaks
    cdef int64_t reached_at
    cdef vector[Share] saved
    cdef Link link
    cdef void move_to(self, int64_t total) noexcept

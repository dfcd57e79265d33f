cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .sites cimport CallSite, SiteFinder


cdef enum:
    MAX_STRETCHES = 64


cdef struct Stretch:
    int64_t start  # The serial number of its first allocation.
    int64_t low_count, low_bytes, high_bytes


@cython.final
@cython.no_gc
cdef class StackTotals:
    cdef readonly tuple calls
    cdef readonly CallSite site
    cdef readonly object device
    cdef readonly int64_t count, nbytes, most, allocations, last, stride, collected_count, collected_bytes
    cdef public int64_t notice_at
    cdef vector[Stretch] history
    cdef dict callers
    cdef CallSite last_call
    cdef StackTotals last_caller
    cdef void add(self, int64_t nbytes, int64_t serial) noexcept
    cdef void remove(self, int64_t nbytes, bint by_collector) noexcept


@cython.final
cdef class StackTable:
    cdef readonly list stacks
    cdef SiteFinder sites
    cdef StackTotals root
    cdef Py_ssize_t size
    cdef StackTotals current(self, CallSite site, device, list calls)
    cdef StackTotals _caller(self, StackTotals stack, CallSite call, Py_ssize_t max_size)

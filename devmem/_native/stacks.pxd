cimport cython
from libc.stdint cimport int64_t
from libcpp.unordered_map cimport unordered_map

from .history cimport History
from .peaks cimport Peaks, Tally
from .sites cimport CallSite, SiteFinder


cdef extern from "<atomic>":
    cdef cppclass SharedCount "std::atomic<int64_t>":
        int64_t load()
        int64_t fetch_add(int64_t)


@cython.final
@cython.no_gc
cdef class Clock:
    cdef readonly int64_t steps
    cdef SharedCount launch_count  # Any thread adds to it, also without the GIL.


@cython.final
@cython.no_gc
cdef class StackTotals(Tally):
    cdef readonly tuple calls
    cdef readonly CallSite site
    cdef readonly object device
    cdef readonly History history
    cdef readonly int64_t most, allocations, collected_count, collected_bytes
    cdef readonly int64_t first_launch, last_launch
    cdef public int64_t notice_at
    cdef Peaks peaks
    cdef Clock clock
    cdef int64_t invocation, made_in_invocation
    cdef dict callers, on_other_devices
    cdef CallSite last_call
    cdef StackTotals last_caller
    cdef void add(self, int64_t nbytes) noexcept
    cdef void remove(self, int64_t nbytes, bint by_collector) noexcept


@cython.final
cdef class StackTable:
    cdef readonly list stacks
    cdef SiteFinder sites
    cdef Peaks peaks
    cdef Clock clock
    cdef object waiting_calls
    cdef StackTotals root
    cdef Py_ssize_t size
    cdef int64_t invocation_count
    cdef unordered_map[size_t, int64_t] invocations  # By the address of the frame.
    cdef StackTotals current(self, CallSite site, device, list calls, int64_t invocation)
    cdef StackTotals on_device(self, StackTotals stack, CallSite site, device)
    cdef CallSite _site_of(self, StackTotals stack, list calls)
    cdef StackTotals _from_cache(self)
    cdef StackTotals _walk(self, list calls, int64_t *invocation)
    cdef int64_t _invocation_of(self, frame) noexcept
    cdef int64_t _waiting_invocation(self, int height) except -1
    cdef StackTotals _caller(self, StackTotals stack, CallSite call, Py_ssize_t max_size)

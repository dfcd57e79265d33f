cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from .linked_list cimport Link
from .peaks cimport Peaks, Tally
from .sites cimport CallSite, SiteFinder
from .stacks cimport Clock, StackTable, StackTotals


cdef class ProcessTotals:
    cdef readonly int64_t in_use, peak, external, serial
    cdef readonly int64_t lent_count, queue_stamp
    cdef readonly SiteFinder sites
    cdef public bint forked
    cdef bint collecting
    cdef public StackTable stacks
    cdef public int64_t notice_above
    cdef public object observer, on_new_thread, capture_stack, sanitizer, run_limit_for
    cdef public bint pooling
    cdef readonly Peaks peaks
    cdef readonly Clock clock
    cdef Link externals
    cdef int observe(self, StackTotals stack) except -1
    cpdef bint diverts(self, bint is_default) noexcept

    cdef inline bint only_counts(self, bint is_default) noexcept:
        """Whether a hook may count a library's request without asking `_tracking/decision.py`."""
        return self.run_limit_for is None and self.sanitizer is None and not (self.pooling and is_default)


cdef class DeviceTotals:
    cdef readonly ProcessTotals process
    cdef readonly int64_t in_use, reserved, external
    cdef readonly int64_t spilled, most_spilled
    cdef int64_t peak, leaked_count, driver_allocs
    cdef readonly bint on_host
    cdef dict pools
    cdef Link sites
    cdef uint64_t last_thread

    cdef inline void note_rise(self) noexcept:
        cdef int64_t total = self.process.in_use + self.process.external
        self.peak = max(self.peak, self.in_use + self.external)
        self.process.peak = max(self.process.peak, total)
        self.process.peaks.after_rise(total)


@cython.final
@cython.no_gc
cdef class SiteTotals(Tally):
    cdef readonly DeviceTotals device
    cdef readonly tuple key
    cdef readonly object label
    cdef int64_t external_count, external_bytes
    cdef public bint forgotten
    cdef Link link

    cdef inline void count_in_use(self, int64_t count, int64_t nbytes) noexcept:
        self.device.process.peaks.before_change(self)
        self.count += count
        self.nbytes += nbytes
        self.device.in_use += nbytes
        self.device.process.in_use += 0 if self.device.on_host else nbytes
        if count > 0:
            self.device.note_rise()

    cdef inline void count_retained(self, int64_t count, int64_t nbytes) noexcept:
        self.device.process.peaks.before_change(self)
        self.retained_count += count
        self.retained_bytes += nbytes

    cdef inline void count_spilled(self, int64_t count, int64_t nbytes) noexcept:
        self.device.process.peaks.before_change(self)
        self.spilled_count += count
        self.spilled_bytes += nbytes
        self.device.in_use -= nbytes
        self.device.process.in_use -= nbytes
        self.device.spilled += nbytes
        self.device.most_spilled = max(self.device.most_spilled, self.device.spilled)

    cdef inline void count_external(self, int64_t count, int64_t nbytes) noexcept:
        self.device.process.peaks.before_change(self)
        self.count += count
        self.nbytes += nbytes
        self.external_count += count
        self.external_bytes += nbytes
        self.device.external += nbytes
        self.device.process.external += nbytes
        if count > 0:
            self.device.note_rise()

    cdef inline bint is_for(self, PyObject *device, label) noexcept:
        # A raw pointer to the DeviceTotals spares the caller a reference count.
        return <PyObject *>self.device == device and self.label is label and not self.forgotten


cdef inline SiteTotals totals_for(DeviceTotals device, CallSite site, label):
    """The row for an allocation. A site remembers its last, so a loop asks the Python layer only once."""
    cdef SiteTotals row = <SiteTotals>site.totals
    if row is None or not row.is_for(<PyObject *>device, label):
        row = site.totals = device.site_totals(site, label)
    return row

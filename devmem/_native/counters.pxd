cimport cython
from libc.stdint cimport int64_t

from .link cimport Link
from .sites cimport CallSite, SiteFinder
from .stacks cimport StackTable, StackTotals


cdef class ProcessTotals:
    cdef readonly int64_t in_use, peak, external, serial
    cdef readonly SiteFinder sites
    cdef public bint forked
    cdef bint collecting
    cdef public StackTable stacks
    cdef public int64_t notice_above
    cdef public object observer, capture_stack, sanitizer, cap_for
    cdef public bint pooling
    cdef int64_t high  # The most that was in use and external together, since a gauge was last read.
    cdef Link gauges
    cdef Link externals
    cdef int observe(self, StackTotals stack) except -1


cdef class DeviceTotals:
    cdef readonly ProcessTotals process
    cdef readonly int64_t in_use, reserved, external
    cdef int64_t peak, leaked_count, driver_allocs
    cdef readonly bint on_host
    cdef dict pools
    cdef Link sites


@cython.final
@cython.no_gc
cdef class SiteTotals:
    cdef DeviceTotals device
    cdef readonly tuple key
    cdef readonly object label
    cdef readonly int64_t count, nbytes  # Of everything: live, retained and external.
    cdef int64_t retained_count, retained_bytes, external_count, external_bytes
    cdef public bint forgotten
    cdef Link link


cdef inline bint is_row_for(SiteTotals row, DeviceTotals device, CallSite site, label) noexcept:
    if row is None or row is not site.totals:
        return False
    return row.device is device and row.label is label and not row.forgotten


cdef inline SiteTotals totals_for(DeviceTotals device, CallSite site, label):
    """The row for an allocation. A site remembers its last, so a loop asks the Python layer only once."""
    cdef SiteTotals row = <SiteTotals>site.totals
    if not is_row_for(row, device, site, label):
        row = site.totals = device.site_totals(site, label)
    return row


cdef inline void count_in_use(SiteTotals row, int64_t count, int64_t nbytes) noexcept:
    row.count += count
    row.nbytes += nbytes
    row.device.in_use += nbytes
    row.device.process.in_use += 0 if row.device.on_host else nbytes
    if count > 0:
        row.device.peak = max(row.device.peak, row.device.in_use)
        _note_peak(row.device.process)


cdef inline void count_retained(SiteTotals row, int64_t count, int64_t nbytes) noexcept:
    row.retained_count += count
    row.retained_bytes += nbytes


cdef inline void count_external(SiteTotals row, int64_t count, int64_t nbytes) noexcept:
    row.count += count
    row.nbytes += nbytes
    row.external_count += count
    row.external_bytes += nbytes
    row.device.external += nbytes
    row.device.process.external += nbytes
    _note_peak(row.device.process)


cdef inline void _note_peak(ProcessTotals process) noexcept:
    process.peak = max(process.peak, process.in_use)
    process.high = max(process.high, process.in_use + process.external)

"""Bytes by source line, by device and for the process. The writing functions are inline, in the .pxd."""

from collections import namedtuple

cimport cython

from .peaks cimport Peak
from .sites cimport PyGC_Disable, PyGC_Enable


cdef extern from "Python.h":
    # Unlike the system's, this number is never given to a later thread.
    uint64_t own_thread "PyThreadState_GetID(PyThreadState_Get())"


SiteReading = namedtuple(
    "SiteReading",
    "key label total_bytes total_count live_bytes live_count retained_bytes external_bytes external_count "
    "spilled_bytes spilled_count",
)
DeviceReading = namedtuple("DeviceReading", "reserved peak leaked_count driver_allocs sites")


cdef class ProcessTotals:
    """The figures of the whole process, and the switches that every allocation looks at.

    `serial` counts allocations. With `stacks` set, they are also counted by call stack. `observer(stack)` is
    then told of one that the stack's `notice_at` asks for, or that takes the process past `notice_above`.
    `on_new_thread(device)` is told when the last thread to allocate on that device was another.
    `capture_stack()` gives what an allocation keeps as its `stack`.
    While the sanitizer is on, `sanitizer(pool, allocation, error)` serves each request.
    `pooling` says that the libraries' arrays come from devmem's pools.
    `run_limit_for(capacity)` gives a device's limit under `devmem run --limit`.
    `lent_count` and `queue_stamp` are explained in `_core/ordering/current_queues.py`.
    Once `forked` is set, nothing changes any more.
    """

    def __init__(self, SiteFinder sites not None):
        self.sites, self.peaks, self.clock = sites, Peaks(), Clock()

    cpdef bint diverts(self, bint is_default) noexcept:
        """Whether devmem should serve a library's request. `is_default` says that it named no allocator."""
        return self.sanitizer is not None or (self.pooling and is_default)

    def follow_peak(self):
        """A `Peak` that begins now."""
        return Peak(self.peaks, self.in_use + self.external)

    def stamp_queue(self, dict stamps not None, queue):
        """Give a queue the next number, in one step that no other thread can come into."""
        self.queue_stamp += 1
        stamps[queue] = self.queue_stamp

    def note_collection(self, phase, info):
        """For `gc.callbacks`. What is freed during a collection was waiting for it."""
        self.collecting = phase == "start"

    cdef int observe(self, StackTotals stack) except -1:
        if stack is not None and self.observer is not None:
            if (<DeviceTotals>stack.device).last_thread != own_thread:
                (<DeviceTotals>stack.device).last_thread = own_thread
                self.on_new_thread(stack.device)
            if stack.count >= stack.notice_at or self.in_use + self.external > self.notice_above:
                self.observer(stack)
        return 0


cdef class DeviceTotals:
    """One physical device. `pools` holds each pool for as long as it has a segment there.

    With `on_host` it counts pinned memory, which stays out of the process's totals.
    """

    def __init__(self, ProcessTotals process not None, bint on_host=False):
        self.process, self.on_host = process, on_host
        self.pools = {}

    def site_totals(self, CallSite site not None, label):
        """The row that counts an allocation. A subclass gives the same row each time."""
        return SiteTotals(self, site.key, label)

    def read(self):
        """Every figure as it stood at one moment. Sites that hold nothing are left out."""
        cdef list rows = []
        cdef SiteTotals row
        cdef Link *link
        # Making a tuple can start a collection, whose finalizers would free memory half way through.
        cdef bint collecting = PyGC_Disable()
        try:
            figures = (self.reserved, self.peak, self.leaked_count, self.driver_allocs)
            link = self.sites.next
            while link != &self.sites:
                row = <SiteTotals>link.owner
                if row.count:
                    rows.append((
                        row.key,
                        row.label,
                        row.nbytes - row.spilled_bytes,
                        row.count - row.spilled_count,
                        row.nbytes - row.spilled_bytes - row.retained_bytes - row.external_bytes,
                        row.count - row.spilled_count - row.retained_count - row.external_count,
                        row.retained_bytes,
                        row.external_bytes,
                        row.external_count,
                        row.spilled_bytes,
                        row.spilled_count,
                    ))
                link = link.next
        finally:
            if collecting:
                PyGC_Enable()
        # The constructors of named tuples are slow Python functions.
        return tuple.__new__(DeviceReading, (*figures, [tuple.__new__(SiteReading, each) for each in rows]))


@cython.final
@cython.no_gc
cdef class SiteTotals(Tally):
    """What one source line holds on one device under one label: live, retained, external and spilled.

    Set `forgotten` to stop its reuse.
    """

    def __init__(self, DeviceTotals device not None, tuple key not None, label):
        self.device, self.key, self.label = device, key, label
        self.link.owner = <void *>self
        device.sites.append(self.link)
        device.process.peaks.add(self)

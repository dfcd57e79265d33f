"""What each line and each call stack held at the moment of a peak.

Copying all their tallies at every new peak would make an allocation slower the more of them there are. So a
new peak copies nothing: it only notes the time. A tally that is about to change for the first time since
then saves its figures with the peak. One that has saved nothing still holds what it held at the peak.
"""

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport INT64_MAX


@cython.no_gc
cdef class Tally:
    """The allocations that something holds, and their bytes."""


cdef inline Share _share_of(Tally tally) noexcept:
    cdef int64_t count = tally.count - tally.spilled_count, nbytes = tally.nbytes - tally.spilled_bytes
    Py_INCREF(tally)
    return Share(<PyObject *>tally, count, nbytes, tally.retained_count, tally.retained_bytes)


cdef void _clear(vector[Share] &shares) noexcept:
    cdef Share each
    for each in shares:
        Py_XDECREF(each.tally)
    shares.clear()


@cython.final
@cython.no_gc
cdef class Peaks:
    """A process's tallies, and the peaks that are following them."""

    def __cinit__(self):
        self.lowest = INT64_MAX

    cdef void add(self, Tally tally) noexcept:
        tally.tally_link.owner = <void *>tally
        self.tallies.append(tally.tally_link)

    cdef void save(self, Tally tally) noexcept:
        cdef Link *link = self.open.next
        while link != &self.open:
            if tally.count and (<Peak>link.owner).reached_at > tally.saved_at:
                (<Peak>link.owner).saved.push_back(_share_of(tally))
            link = link.next
        tally.saved_at = self.clock

    cdef void raise_to(self, int64_t total) noexcept:
        cdef Link *link = self.open.next
        self.lowest = INT64_MAX
        while link != &self.open:
            if total > (<Peak>link.owner).nbytes:
                (<Peak>link.owner).move_to(total)
            self.lowest = min(self.lowest, (<Peak>link.owner).nbytes)
            link = link.next


@cython.final
@cython.no_gc
cdef class Peak:
    """The most that is held from its making, for as long as it lives. `total` is what is held now."""

    def __cinit__(self, Peaks peaks not None, int64_t total):
        self.peaks, self.link.owner = peaks, <void *>self
        peaks.open.append(self.link)
        self.move_to(total)
        peaks.lowest = min(peaks.lowest, total)

    def __dealloc__(self):
        _clear(self.saved)

    cdef void move_to(self, int64_t total) noexcept:
        self.peaks.clock += 1
        self.nbytes, self.reached_at = total, self.peaks.clock
        _clear(self.saved)

    def shares(self):
        """The peak's bytes, and each tally that held any then.

        A tally comes with its count and bytes, and the count and bytes of what was retained among them.
        """
        cdef vector[Share] found = self.saved
        cdef int64_t nbytes = self.nbytes
        cdef Link *link = self.peaks.tallies.next
        cdef Share each
        for each in found:
            Py_INCREF(<object>each.tally)
        while link != &self.peaks.tallies:
            if (<Tally>link.owner).count and (<Tally>link.owner).saved_at < self.reached_at:
                found.push_back(_share_of(<Tally>link.owner))
            link = link.next
        try:  # Making tuples may run a finalizer, so they are made only once all has been read.
            return nbytes, [
                (<object>each.tally, each.count, each.nbytes, each.retained_count, each.retained_bytes)
                for each in found
                if each.count
            ]
        finally:
            _clear(found)

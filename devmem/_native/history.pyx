"""What something has held from step to step, in a bounded space. Growth is judged from this alone."""

cimport cython


cdef enum:
    MAX_STRETCHES = 64


cdef inline Stretch _joined(Stretch a, Stretch b) noexcept:
    return Stretch(
        a.start, min(a.low_count, b.low_count), min(a.low_bytes, b.low_bytes), max(a.high_bytes, b.high_bytes)
    )


@cython.final
@cython.no_gc
cdef class History:
    """The least and the most that was held in each stretch of `stride` steps.

    When there are too many stretches, neighbours merge and the stride doubles. `first` and `last` are the
    times of the first and the latest step, on whichever clock the caller keeps.
    """

    cpdef void add(self, int64_t moment, int64_t count, int64_t nbytes) noexcept:
        """Take a step, at which `count` allocations hold `nbytes`."""
        cdef int index
        cdef Stretch step = Stretch(moment, count, nbytes, nbytes)
        cdef Stretch *latest
        self.stride = self.stride or 1
        if self.steps & (self.stride - 1):  # The stride is a power of two.
            latest = &self.parts.back()
            latest[0] = _joined(latest[0], step)
        else:
            if self.parts.size() == MAX_STRETCHES:
                for index in range(MAX_STRETCHES // 2):
                    self.parts[index] = _joined(self.parts[2 * index], self.parts[2 * index + 1])
                self.parts.resize(MAX_STRETCHES // 2)
                self.stride *= 2
            self.parts.push_back(step)
        if not self.steps:
            self.first = moment
        self.steps += 1
        self.last = moment

    cpdef bint has_risen(self) noexcept:
        """Whether the latest stretch stayed above some earlier one. Only then can there be growth."""
        cdef Stretch each
        for each in self.parts:
            if each.low_bytes < self.parts.back().low_bytes:
                return True
        return False

    def stretches(self):
        """For each: the time at its start, its lowest count and bytes, and its highest bytes."""
        cdef vector[Stretch] copy = self.parts  # Making the tuples may run a finalizer that allocates.
        return [(each.start, each.low_count, each.low_bytes, each.high_bytes) for each in copy]

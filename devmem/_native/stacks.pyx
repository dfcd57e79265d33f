"""What each call stack holds, and the least that it held in each stretch of its allocations.

Growth is judged from these figures. They are exact, and depend only on the order of allocations and frees.
"""

cimport cython

from .sites cimport Origin, calling_frame, frame_below


cdef enum:
    MAX_USER_CALLS = 8
    MAX_LIBRARY_CALLS = 4
    MAX_STACKS = 16384  # Past this many, new stacks are told apart by their line alone.
    MAX_LINES = 2 * MAX_STACKS  # Past this many, all new stacks count as one.


@cython.final
@cython.no_gc
cdef class StackTotals:
    """`calls` are those in the user's code and in libraries, innermost first. `site` is the line to name.

    Each stretch covers `stride` allocations. When there are too many, neighbours merge and it doubles.
    The ledger's observer is told of the first allocation, and of one that brings `count` to `notice_at`.
    """

    def stretches(self):
        """For each: the serial number at its start, its lowest count and bytes, and its highest bytes."""
        cdef vector[Stretch] copy = self.history  # Making the tuples may run a finalizer that allocates.
        return [(each.start, each.low_count, each.low_bytes, each.high_bytes) for each in copy]

    cdef void add(self, int64_t nbytes, int64_t serial) noexcept:
        cdef int index
        cdef Stretch *stretch
        if self.allocations % self.stride == 0:
            if self.history.size() == MAX_STRETCHES:
                for index in range(MAX_STRETCHES // 2):
                    self.history[index] = _joined(self.history[2 * index], self.history[2 * index + 1])
                self.history.resize(MAX_STRETCHES // 2)
                self.stride *= 2
            self.history.push_back(Stretch(serial, self.count, self.nbytes, 0))  # Its room is reserved.
        # Between two allocations a stack only falls, so it is lowest just before one.
        stretch = &self.history.back()
        stretch[0] = _joined(stretch[0], Stretch(serial, self.count, self.nbytes, self.nbytes + nbytes))
        self.count += 1
        self.nbytes += nbytes
        self.most = max(self.most, self.nbytes)
        self.allocations += 1
        self.last = serial

    cdef void remove(self, int64_t nbytes, bint by_collector) noexcept:
        self.count -= 1
        self.nbytes -= nbytes
        if by_collector:
            self.collected_count += 1
            self.collected_bytes += nbytes


cdef inline Stretch _joined(Stretch a, Stretch b) noexcept:
    return Stretch(
        a.start, min(a.low_count, b.low_count), min(a.low_bytes, b.low_bytes), max(a.high_bytes, b.high_bytes)
    )


cdef StackTotals _new_stack(tuple calls):
    cdef StackTotals stack = StackTotals.__new__(StackTotals)
    stack.calls, stack.stride, stack.notice_at, stack.callers = calls, 1, 1, {}
    return stack


@cython.final
cdef class StackTable:
    """A tree of call stacks, from the innermost call outward. `stacks` lists those that have allocated."""

    def __init__(self, SiteFinder sites not None):
        self.sites, self.stacks, self.root = sites, [], _new_stack(())

    cdef StackTotals current(self, CallSite site, device, list calls):
        """The stack of `calls`, or else the calling thread's.

        `site` is the line to name, or None for the nearest of the user's.
        """
        cdef StackTotals stack = self.root
        cdef CallSite call
        cdef int user_calls = 0, library_calls = 0, depth = 0
        frame = calling_frame() if calls is None else None
        while stack is not None and user_calls < MAX_USER_CALLS:
            if frame is not None:
                call, frame = self.sites.site_of(frame), frame_below(frame)
            elif calls is not None and depth < len(calls):
                call, depth = calls[depth], depth + 1
            else:
                break
            if call.origin == Origin.USER or (
                call.origin == Origin.LIBRARY and library_calls < MAX_LIBRARY_CALLS
            ):
                user_calls += call.origin == Origin.USER
                library_calls += call.origin == Origin.LIBRARY
                stack = self._caller(stack, call, MAX_STACKS)
        if stack is None or stack is self.root:
            stack = self._caller(self.root, self.sites.user(calls), MAX_LINES) or self.root
        if stack.site is None:
            site = site or self.sites.user(calls)
            stack.history.reserve(MAX_STRETCHES)
            if stack.site is None:  # Finding the site can let another thread in.
                stack.site = site
                self.stacks.append(stack)
        if stack.device is not device:
            stack.device = device
        return stack

    cdef StackTotals _caller(self, StackTotals stack, CallSite call, Py_ssize_t max_size):
        """`stack` with one more caller. None if that would be new, and the table has `max_size` already."""
        if stack.last_call is call:
            return stack.last_caller
        cdef StackTotals longer = stack.callers.get(call.key)
        if longer is None:
            if self.size >= max_size:
                return None
            self.size += 1
            longer = stack.callers.setdefault(call.key, _new_stack((*stack.calls, call)))
        previous = stack.last_call  # Dropping it can run Python, so that waits until both are set.
        stack.last_caller, stack.last_call = longer, call
        del previous
        return longer

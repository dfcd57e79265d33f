"""What each call stack holds on each device, and its history.

The figures are exact, and depend only on the order of allocations, frees and launches.
"""

import sys
import threading

cimport cython

from .sites cimport FrameCursor, Origin, PyGC_Disable, PyGC_Enable, calling_frame, frame_below, own_frames


cdef extern from "frames.h":
    ctypedef struct PyFrameObject
    bint is_resumable(void *code)
    bint mark_as_seen(PyFrameObject *frame)


cdef enum:
    MAX_USER_CALLS = 8
    MAX_LIBRARY_CALLS = 4
    MAX_STACKS = 16384  # Past this many, new stacks are told apart by their line alone.
    MAX_LINES = 2 * MAX_STACKS  # Past this many, all new stacks count as one.
    MAX_STEP = 256  # A library's call that allocates more often than this is the program's main loop.
    MAX_FRAMES = 4096


@cython.final
@cython.no_gc
cdef class Clock:
    """How far the program has come: the steps of all its stacks, and the kernels that it has launched."""

    @property
    def launches(self):
        return self.launch_count.load()


@cython.final
@cython.no_gc
cdef class StackTotals(Tally):
    """`calls` are those in the user's code and in libraries, innermost first. `site` is the line to name.

    Each allocation is a step of `history`, except that all that a library makes in one call from the user's
    line is one step. `first_launch` and `last_launch` are the clock's launches at its first and last step.
    The ledger's observer is told of the first allocation, and of one that brings `count` to `notice_at`.
    """

    cdef void add(self, int64_t nbytes) noexcept:
        self.peaks.before_change(self)
        if not 0 < self.made_in_invocation < MAX_STEP or not self.history.steps:
            self.clock.steps += 1
            self.last_launch = self.clock.launch_count.load()
            if not self.history.steps:
                self.first_launch = self.last_launch
            # Between two allocations a stack only falls, so it is lowest just before one.
            self.history.add(self.clock.steps, self.count, self.nbytes)
        self.made_in_invocation += self.invocation != 0
        self.count += 1
        self.nbytes += nbytes
        self.history.note_high(self.nbytes)
        self.most = max(self.most, self.nbytes)
        self.allocations += 1

    cdef void remove(self, int64_t nbytes, bint by_collector) noexcept:
        self.peaks.before_change(self)
        self.count -= 1
        self.nbytes -= nbytes
        if by_collector:
            self.collected_count += 1
            self.collected_bytes += nbytes


cdef bint _may_be_a_step(CallSite call) noexcept:
    """Whether it is a library's call, but no generator, which keeps one frame for a whole loop."""
    return call.origin == Origin.LIBRARY and not is_resumable(<void *>call.code)


cdef StackTotals _new_stack(tuple calls):
    cdef StackTotals stack = StackTotals.__new__(StackTotals)
    stack.calls, stack.notice_at, stack.callers, stack.history = calls, 1, {}, History()
    return stack


@cython.final
cdef class StackTable:
    """A tree of call stacks, from the innermost call outward. `stacks` lists those that have allocated.

    A library's own thread has no call of the user's, so its stack goes on with those of the thread that waits
    for it. `waiting_calls(is_native)` gives that thread's calls, if any. `is_native` says that the
    allocating thread runs no Python.
    """

    def __init__(self, SiteFinder sites not None, Peaks peaks not None, Clock clock not None, waiting_calls):
        self.sites, self.peaks, self.clock, self.waiting_calls = sites, peaks, clock, waiting_calls
        self.stacks, self.root = [], _new_stack(())

    cdef StackTotals current(self, CallSite site, device, list calls, int64_t invocation):
        """The stack of `calls`, or else the calling thread's.

        `site` is the line to name, or None for the nearest of the user's. With `calls` comes the number of
        the C library's `invocation`, made negative, or 0 if that is not known.
        """
        cdef StackTotals stack = self._from_cache() if calls is None else None
        if stack is None:
            stack = self._walk(calls, &invocation)
        if stack.device is not device:
            stack = self.on_device(stack, site or self._site_of(stack, calls), device)
        if invocation != stack.invocation:
            stack.invocation, stack.made_in_invocation = invocation, 0
        return stack

    cdef CallSite _site_of(self, StackTotals stack, list calls):
        cdef CallSite nearest = self.sites.user(list(stack.calls))
        return nearest if nearest.origin == Origin.USER else self.sites.user(calls)

    cdef StackTotals on_device(self, StackTotals stack, CallSite site, device):
        """The totals of the same calls on `device`. A stack's own are those of the first device it used."""
        cdef StackTotals first = stack
        cdef dict others
        if first.device is not None and first.device is not device:
            others = {first.device: first}  # Making it can let another thread in, so the test comes after.
            if first.on_other_devices is None:
                first.on_other_devices = others
            others = first.on_other_devices
            stack = others.get(device) or others.setdefault(device, _new_stack(first.calls))
            stack.on_other_devices = others
        if stack.device is None:
            stack.site, stack.device, stack.peaks, stack.clock = site, device, self.peaks, self.clock
            self.peaks.add(stack)
            self.stacks.append(stack)
        return stack

    cdef StackTotals _from_cache(self):
        """The usual case, without frame objects: all calls are known, and no library is allocating."""
        cdef StackTotals stack = self.root
        cdef CallSite call
        cdef int user_calls = 0, library_calls = 0
        cdef FrameCursor frame = own_frames()
        while stack is not None and user_calls < MAX_USER_CALLS and not frame.at_end():
            call = self.sites.cached(frame.instruction())
            if call is None or (call.origin == Origin.LIBRARY and not user_calls):
                return None
            if _counts(call, &user_calls, &library_calls):
                stack = self._caller(stack, call, MAX_STACKS)
            frame.advance()
        return stack if user_calls else None

    cdef StackTotals _walk(self, list calls, int64_t *invocation):
        cdef StackTotals stack = self.root
        cdef CallSite call
        cdef int user_calls = 0, library_calls = 0, depth = 0
        cdef list listed = calls
        frame = calling_frame() if calls is None else None
        cdef bint is_own_thread = True
        entry = None  # The library's frame that the user's line called.
        cdef int height = 0  # In a waiting thread, that frame's place from the outermost, which is 1.
        while stack is not None and user_calls < MAX_USER_CALLS:
            if frame is not None:
                call = self.sites.site_of(frame)
                if not user_calls and _may_be_a_step(call):
                    entry = frame
                frame = frame_below(frame)
            elif listed is not None and depth < len(listed):
                call = listed[depth]
                if not is_own_thread and not user_calls and _may_be_a_step(call):
                    height = len(listed) - depth
                depth += 1
            elif not user_calls and is_own_thread:
                listed, depth = self.waiting_calls(calls is not None and len(calls) < 2), 0
                # Where in the library the other thread is waiting is a matter of chance.
                is_own_thread, entry, library_calls = False, None, MAX_LIBRARY_CALLS
                continue
            else:
                break
            if _counts(call, &user_calls, &library_calls):
                stack = self._caller(stack, call, MAX_STACKS)
        if entry is not None and user_calls:
            invocation[0] = self._invocation_of(entry)
        elif height and user_calls:
            invocation[0] = self._waiting_invocation(height)
        if stack is None or stack is self.root:
            stack = self._caller(self.root, self.sites.user(calls), MAX_LINES) or self.root
        return stack

    cdef int64_t _invocation_of(self, frame) noexcept:
        """A number for a running call. A later call's frame often has the same address, but not the mark."""
        cdef size_t address = <size_t><void *>frame
        if not mark_as_seen(<PyFrameObject *>frame) or not self.invocations.count(address):
            if self.invocations.size() >= MAX_FRAMES:
                self.invocations.clear()
            self.invocation_count += 1
            self.invocations[address] = self.invocation_count
        return self.invocations[address]

    cdef int64_t _waiting_invocation(self, int height) except -1:
        """`_invocation_of` a frame of the main thread. It runs no Python while it holds those frames."""
        main, frames = threading.main_thread().ident, []
        cdef bint collecting = PyGC_Disable()
        try:
            frame = sys._current_frames().get(main)
            while frame is not None:
                frames.append(frame)
                frame = frame_below(frame)
            return self._invocation_of(frames[len(frames) - height]) if height <= len(frames) else 0
        finally:
            if collecting:
                PyGC_Enable()

    cdef StackTotals _caller(self, StackTotals stack, CallSite call, Py_ssize_t max_size):
        """`stack` with one more caller. None if that would be new, and the table has `max_size` already."""
        if stack.last_call is call:
            return stack.last_caller
        cdef StackTotals longer = stack.callers.get(call.number)
        if longer is None:
            if self.size >= max_size:
                return None
            self.size += 1
            longer = stack.callers.setdefault(call.number, _new_stack((*stack.calls, call)))
        previous = stack.last_call  # Dropping it can run Python, so that waits until both are set.
        stack.last_caller, stack.last_call = longer, call
        del previous
        return longer


cdef inline bint _counts(CallSite call, int *user_calls, int *library_calls) noexcept:
    """Whether a call is one of those that tell stacks apart. If so, it is counted."""
    if call.origin == Origin.USER:
        user_calls[0] += 1
    elif call.origin == Origin.LIBRARY and library_calls[0] < MAX_LIBRARY_CALLS:
        library_calls[0] += 1
    else:
        return False
    return True

"""The life of one allocation, from the request to the moment its last holder goes.

`State` in the .pxd names the steps, and `docs/architecture.md` draws them.

Every handle that devmem gives out keeps the allocation's one `Keepalive`, whose destructor tells the
allocation that the last handle has gone. On OpenCL the observer keeps it for them, as it counts their
holders.
"""

import sys

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF
from libc.stdint cimport SIZE_MAX, uint64_t

from .block_pool cimport Fit, any_fit
from .counters cimport SiteTotals, totals_for
from .linked_list cimport PyList_Append, add_owners, owners

from .._core.errors import ReleasedError, fork_error


cdef class AllocationList:
    """Allocations that belong together, such as a scope's. It keeps none of them alive."""

    def allocations(self):
        return owners(&self.members)

    def made_after(self, long long serial):
        """The members with a higher serial. It looks only at those that have joined since."""
        cdef list found = []
        cdef Link *link = self.members.prev
        while link != &self.members and (<Allocation>link.owner)._joined_at > serial:
            if (<Allocation>link.owner).serial > serial:
                PyList_Append(found, <PyObject *>link.owner)
            link = link.prev
        return found

    def __bool__(self):
        return not self.members.alone()


cdef dict _modules = sys.modules
cdef AllocationList _left_to_views = AllocationList()


include "pool.pxi"
include "spilling.pxi"


cdef inline void _put_on_the_books(Allocation allocation, Link *members, State state) noexcept:
    allocation.totals.device.process.serial += 1
    allocation.serial = allocation.totals.device.process.serial
    allocation.state = state
    allocation._pool_link.owner = allocation._scope_link.owner = <void *>allocation
    members.append(allocation._pool_link)
    if allocation.stack_totals is not None:
        allocation.thread = PyThread_get_thread_ident()
        allocation.stack_totals.add(allocation.nbytes)


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Allocation:
    """One request, and its hold on a block.

    `free_list` is where the block goes back to, and so says which queues may have work on it. `queue` is
    the library's own object for the first of them, or None for the context's default. `exposed` is set
    once the program may have queued work that devmem did not see. `advice` replaces the usual advice in a
    `ReleasedError`. `last_transfer` is the Python layer's note of the latest copy that did not wait.

    On CUDA, `is_lent` says that the program has an array or handle of it, and `first_work` is the Python
    layer's fence for the work that comes before the program's own.

    Under the sanitizer, `guards` is its note of the guard bytes, of which `front` lie before the data.

    In a pool that spills, `is_movable` says that it is open, has a block, and has no keepalive. `returns` is
    the Python layer's count of the times that it has come back from the host.
    """

    @property
    def segment(self):
        return None if self.block == NULL else <Segment>self.block.segment

    @property
    def offset(self):
        return 0 if self.block == NULL else self.block.offset + self.front

    @property
    def extent(self):
        """The bytes that its block must have."""
        return self.nbytes + self.padding

    def pad(self, size_t front, size_t back):
        """Ask for guard bytes around the data, before it is served. They raise its pool's allowance."""
        self.pool.allowance += front + back - self.padding
        self.front, self.padding = front, front + back

    cpdef int check_guards(self) except -1:
        """Raise if the sanitizer finds, or has found, a bad write."""
        guards = self.guards  # It loses them if another thread spills it meanwhile.
        if guards is not None and not self.pool.process.forked:
            self.pool.policy.quarantine.inspect(self)
            guards.raise_damage()
        return 0

    @property
    def block_size(self):
        return 0 if self.block == NULL else self.block.size

    def count_on(self, DeviceTotals device not None):
        """Move it to the books of another device of its context."""
        cdef SiteTotals row = totals_for(device, self.site, self.label)
        cdef long long nbytes = self.nbytes
        cdef StackTotals stack = self.stack_totals
        if stack is not None and device.process.stacks is not None:
            stack = device.process.stacks.on_device(stack, stack.site, device)
        if self.block == NULL and self.state != State.EXTERNAL:
            return
        if self.state == State.FREED or self.state == State.RETURNING:
            return
        if stack is not self.stack_totals:
            self.stack_totals.remove(nbytes, False)
            self.stack_totals.allocations -= 1
            self.stack_totals = stack
            stack.add(nbytes)
        if self.state == State.EXTERNAL:
            self.totals.count_external(-1, -nbytes)
            row.count_external(1, nbytes)
        else:
            # A pool's default limit is its own device's size, and so does not cover another device.
            is_exempt = device is not self.pool.totals and not self.pool.has_limit
            self._move_block(device, self.block.size if is_exempt else 0)
            self.totals.count_in_use(-1, -nbytes)
            row.count_in_use(1, nbytes)
        if self.state == State.RETAINED:
            self.totals.count_retained(-1, -nbytes)
            row.count_retained(1, nbytes)
        self.totals = row

    cdef void _move_block(self, DeviceTotals device, size_t credit) noexcept:
        self.totals.device.reserved -= self.block.size
        device.reserved += self.block.size
        self.pool.allowance += credit - self.credit
        self.credit = credit

    def swap_free_list(self, FreeList expected not None, FreeList replacement not None):
        """Change `free_list`, unless another thread has changed it from `expected` first."""
        if self.free_list is expected:
            self.free_list = replacement

    cpdef int check_open(self) except -1:
        if self.pool.process.forked:
            raise fork_error()
        if self.state != State.OPEN:
            raise self.pool.policy.released_error(self)

    cdef Keepalive keepalive(self):
        cdef Keepalive keepalive
        if self._keepalive != NULL:
            return <Keepalive>self._keepalive
        keepalive = Keepalive.__new__(Keepalive)
        keepalive.allocation = self
        self._keepalive = <PyObject *>keepalive
        self._set_movable(False)
        return keepalive

    cdef Keepalive begin_use(self):
        """Bring it back if it is spilled. It then stays on the device for as long as the result lives."""
        cdef Keepalive keepalive = self.keepalive()
        self.uses += 1
        while self.host_copy is not None:
            self.pool.policy.bring_back(self)
        self.check_open()  # Another thread may have closed it meanwhile.
        return keepalive

    cdef inline void _set_movable(self, bint is_movable) noexcept:
        """It joins the end of its pool's list, which is therefore in the order of last use."""
        if is_movable == self.is_movable:
            return
        cdef long long nbytes = self.block.size - self.padding
        self.is_movable = is_movable
        self._pool_link.unlink()
        if is_movable:
            self.pool.movable.append(self._pool_link)
        else:
            self.pool.members.append(self._pool_link)
        self.pool.movable_bytes += nbytes if is_movable else -nbytes

    cdef void _count_spilled(self, long long sign) noexcept:
        cdef long long nbytes = sign * <long long>self.nbytes
        self.pool.spilled_bytes += nbytes
        self.totals.count_spilled(sign, nbytes)
        if self.stack_totals is not None:
            self.pool.process.peaks.before_change(self.stack_totals)
            self.stack_totals.spilled_count += sign
            self.stack_totals.spilled_bytes += nbytes

    def hold(self):
        """Its keepalive, or None if it has been freed."""
        return None if self.state == State.FREED or self.state == State.NEW else self.keepalive()

    cpdef Loan lend(self):
        """The one loan that the program's arrays and handles share. The caller must hold the allocation."""
        cdef Loan loan
        if self._loan != NULL:
            return <Loan>self._loan
        loan = Loan.__new__(Loan)
        loan._keepalive = self.keepalive()
        self._loan = <PyObject *>loan
        self._set_lent(True)
        return loan

    cdef inline void _set_lent(self, bint is_lent) noexcept:
        if is_lent != self.is_lent:
            self.is_lent, self._queue_stamp = is_lent, self.pool.process.queue_stamp
            self.pool.process.lent_count += 1 if is_lent else -1

    cpdef bint is_only_on(self, queue) noexcept:
        """Whether this queue of the library's runs in order, and is the only one that it is known to use."""
        cdef FreeList own = self.free_list
        return own is not None and own.reusable and own.queue_id == <size_t><void *>queue

    cpdef int note_switches(self) except -1:
        """Count the queues that have become current while it is lent."""
        cdef long long stamp = self.pool.process.queue_stamp
        if self.is_lent and self._queue_stamp != stamp:
            self.pool.policy.note_queues_since(self, self._queue_stamp)
            self._queue_stamp = stamp
        return 0

    cpdef RevocableHandle revocable(self, handle):
        """The one revocable handle, which is made from `handle` if there is none."""
        if self._revocable != NULL:
            return <RevocableHandle>self._revocable
        # Making it can start a collection, and so let another thread in. The state is read afterwards.
        cdef RevocableHandle made = RevocableHandle.__new__(RevocableHandle)
        if self._revocable != NULL:
            return <RevocableHandle>self._revocable
        made.allocation = self
        if self._keepalive != NULL and (self.state != State.RETAINED or self.first_state != State.OPEN):
            made._handle, made._keepalive = handle, <Keepalive>self._keepalive
            self._revocable = <PyObject *>made
        return made

    cpdef int move_to(self, AllocationList scope) except -1:
        """Leave the present scope, and join `scope` if it is not None and a buffer still owns this."""
        previous = self.scope
        self._scope_link.unlink()
        self.scope = scope if self.state == State.OPEN else None
        if self.scope is not None:
            scope.members.append(self._scope_link)
            self._joined_at = self.pool.process.serial
        del previous

    def leave_to_views(self):
        """Leave the scope. The program has only views, which cannot close it, so dropping them is no leak."""
        self.move_to(_left_to_views)

    cpdef int close(self, CallSite site) except -1:
        """Free the block, or retain it if a handle holds it. A buffer's revocable handle is revoked."""
        if self.state == State.OPEN or self.state == State.HELD:
            self._let_go(site)
            if self.guards is not None and self.state == State.RETAINED:
                self.pool.policy.quarantine.inspect(self)

    def release(self):
        """Close it from the calling line, and revoke its arrays even where they are its owners."""
        self.close(self.pool.process.sites.caller())
        if self._revocable != NULL and not self.pool.process.forked:
            _revoke(<RevocableHandle>self._revocable)

    def stop_tracking(self):
        """Take an external allocation off the books."""
        self.end_external()

    cdef void end_external(self) noexcept:
        if self.state == State.EXTERNAL:
            self.state = State.FREED
            self._pool_link.unlink()
            self.totals.count_external(-1, -<long long>self.nbytes)
            if self.stack_totals is not None:
                self.stack_totals.remove(self.nbytes, self.totals.device.process.collecting)

    cdef int owner_died(self) except -1:
        """Called when the buffer of an open allocation, or the last handle of any other, has died."""
        # At exit the memory goes with the process, and the modules of the Python layer may be gone.
        return 0 if Py_IsFinalizing() else self._let_go(None)

    cdef inline int _let_go(self, CallSite closed_at) except -1:
        if self.pool.process.forked:
            return 0
        if self.owns_lease:
            self.owns_lease = False
            self.leased.disown()
        elif self.pool.spills and self.state == State.OPEN and self.leased is not None:
            self.leased.keep_for_holders(self)  # A C library may have retained it by its bare address.
        if not self.exposed or self.pool.current_queue is None:
            return self._settle(closed_at)
        return self._let_go_on_current_queue(closed_at)

    cdef int _let_go_on_current_queue(self, CallSite closed_at) except -1:
        try:
            self._note_queues()
        finally:
            self._settle(closed_at)
        return 0

    cdef int _note_queues(self) except -1:
        try:
            self._note_current_queue()
        except BaseException:
            # That was Ctrl-C. The block must still go back behind those queues' work.
            self._note_current_queue()
            raise
        return 0

    cdef int _note_current_queue(self) except -1:
        """The queue that is current when a holder goes is the likeliest to have work on the memory."""
        if self.is_lent:
            self.note_switches()
        try:
            queue = self.pool.current_queue(self.pool.device_index)
        except RuntimeError:  # The driver is broken, so this thread has queued nothing.
            return 0
        if self.free_list is not None and not self.is_only_on(queue):
            self.pool.policy.note_queue(self, queue)
        return 0

    cdef inline int _settle(self, CallSite closed_at) except -1:
        """Make the one change of state that follows from a close, or from a death if `closed_at` is None."""
        cdef State before = self.state
        cdef bint is_leak
        if before == State.FREED or (before == State.RETAINED and closed_at is not None):
            return 0  # Another thread was first.
        if closed_at is not None:
            self.closed_at = closed_at
        if self._keepalive == NULL or self.host_copy is not None:
            is_leak = before == State.OPEN and closed_at is None and self.scope is None
            return self._free(is_leak, closed_at is not None)
        if closed_at is None:
            self.state = State.HELD if before == State.OPEN else before
        else:
            self.state = State.RETAINED
            self.totals.count_retained(1, self.nbytes)
        scope = self.scope
        self.move_to(None)
        if before == State.OPEN and closed_at is not None and self._revocable != NULL:
            _revoke(<RevocableHandle>self._revocable)
        del scope
        return 0

    cdef inline void _take_off_the_books(self, bint leaked) noexcept:
        self._set_movable(False)
        if self.host_copy is not None:
            self._count_spilled(-1)
        if self.state == State.RETAINED:
            self.totals.count_retained(-1, -<long long>self.nbytes)
        self.totals.count_in_use(-1, -<long long>self.nbytes)
        if self.stack_totals is not None:
            self.stack_totals.remove(self.nbytes, self.pool.process.collecting)
        if leaked:
            self.pool.totals.leaked_count += 1
        if self.totals.device is not self.pool.totals:
            self._move_block(self.pool.totals, 0)

    cdef inline int _free(self, bint leaked, bint by_close) except -1:
        cdef bint is_unwanted, needs_policy = False
        cdef FreeList target = self.free_list
        if self.state != State.RETURNING:
            self._take_off_the_books(leaked)
        if self.leased is not None:
            self.leased.end_lease(0 if self.closed_at is None else self.closed_at.number)
        self.state, self.free_list = State.FREED, None
        self._pool_link.unlink()
        if self.scope is not None:
            self._scope_link.unlink()
        if self.guards is not None:  # It keeps its block until `end_quarantine`.
            self.pool.quarantined[self] = target
        elif self.block != NULL:
            self.pool.give_block(self.block, target)
            self.pool.allowance -= self.padding  # There is some if the sanitizer was interrupted.
            is_unwanted = not self.pool.caching and (<Segment>self.block.segment).users == 0
            needs_policy = is_unwanted or not target.reusable
            self.block = NULL
        # The change is complete, so destructors may run from here on. A closed buffer must keep no queue.
        self.host_copy = self.queue = self.scope = self.leased = self.first_work = None
        if needs_policy:
            self.pool.policy.after_free(self.pool, target)
        if self.guards is not None:
            self.pool.policy.quarantine.admit(self, by_close)
        if leaked:
            self.pool.policy.report_leak(self)
        return 0


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Keepalive:
    """Holds an allocation's block for as long as it lives.

    The cycle collector does not track it. So it dies only when its last holder has really gone, and not
    while a user's ``__del__`` can still use that holder or bring it back to life.
    """

    def __dealloc__(self):
        cdef Allocation allocation = self.allocation
        if allocation is None:
            return
        allocation._keepalive = NULL
        if allocation.state == State.EXTERNAL:
            allocation.end_external()
        elif allocation.state == State.OPEN:
            allocation._set_movable(allocation.pool.spills and allocation.block != NULL)
        elif allocation.state != State.NEW and allocation.state != State.FREED:
            allocation.owner_died()


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Loan:
    """Lives as long as the program has an array or handle of an allocation. devmem's own have none."""

    def __dealloc__(self):
        if self._keepalive is None:
            return
        cdef Allocation allocation = self._keepalive.allocation
        allocation._loan = NULL
        try:
            if allocation.pool.current_queue is not None:
                if not allocation.pool.process.forked and not Py_IsFinalizing():
                    allocation._note_queues()
        finally:
            allocation._set_lent(allocation._loan != NULL)  # Another thread may have borrowed it meanwhile.


@cython.final
@cython.no_gc_clear
cdef class RevocableHandle:
    """A buffer's handle. Arrays that reach their memory only through this lose it when the buffer closes."""

    def shared_events(self):
        """The one list of events for all those arrays, where the library's arrays have such a list."""
        cdef list fresh = []  # Making it can let another thread in, so it is made before the test.
        if self.events is None:
            self.events = fresh
        return self.events

    cpdef get(self):
        """The handle, which holds the memory for as long as the caller has it."""
        if self.allocation.pool.process.forked:
            raise fork_error()
        if self._keepalive is None:
            raise self.allocation.pool.policy.released_error(self.allocation)
        return self._handle

    def __dealloc__(self):
        if self.allocation is not None and self.allocation._revocable == <PyObject *>self:
            self.allocation._revocable = NULL
            if self.allocation.pool.process.forked:  # The handle's destructor would call the parent's driver.
                Py_INCREF(self._handle)


cdef int _revoke(RevocableHandle revocable) except -1:
    handle, keepalive, events = revocable._handle, revocable._keepalive, revocable.events
    revocable._handle = revocable._keepalive = revocable.events = None
    del events, handle, keepalive
    return 0


cpdef Keepalive track_external(
    totals, size_t nbytes, size_t address=0, list calls=None, long long invocation=0
):
    """Count an allocation that a library made by itself, for as long as the result lives.

    `calls` are those that it was made in, innermost first, if that was not here and now. `invocation` is as
    for `StackTable.current`.
    """
    cdef ProcessTotals process = (<DeviceTotals?>totals).process
    cdef Allocation allocation = Allocation.__new__(Allocation)
    cdef StackTotals stack = None
    if process.stacks is not None:
        stack = process.stacks.current(None, totals, calls, invocation)
    # The stack has the user's line already, which saves a second walk.
    cdef CallSite site = stack.site if stack is not None and stack.calls else process.sites.user(calls)
    allocation.nbytes, allocation.address, allocation.label = nbytes, address, None
    allocation.site, allocation.stack_totals = site, stack
    allocation.totals = totals_for(<DeviceTotals>totals, site, None)
    if process.capture_stack is not None and calls is None:
        allocation.stack = process.capture_stack()
    cdef Keepalive keepalive = allocation.keepalive()
    _put_on_the_books(allocation, &process.externals, State.EXTERNAL)
    allocation.totals.count_external(1, nbytes)
    process.observe(stack)
    return keepalive


def external_allocations(ProcessTotals process not None):
    return owners(&process.externals)

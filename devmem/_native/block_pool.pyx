"""Cuts blocks from segments, and merges them again when they come back.

A *segment* is one driver allocation, and a *block* is a piece of it. A block is either in use or in a free
list, and each free list stands for the work that may still be queued on its blocks:

- The *ready* list waits for nothing. Any queue may take from it.
- Each in-order queue has a *reusable* list. That queue may take from it at once, because its new work runs
  after its old work.
- A *pending* list holds blocks that were used on several queues, or on one that keeps no order. No queue
  may take from it without waiting.

This module knows nothing of events. A list stamps each block as it arrives, and the Python layer reads the
list's stamp, records an event, and calls `advance` with that stamp once the event has passed.

A block that comes back to a reusable list first goes, whole, into a *bin* of blocks of its size, because
loops ask for the same sizes again. Bins are flushed into the list's index when a request finds no fit.

A pool that `keeps_whole` cuts nothing and has no bins: each block is a whole segment, which may be larger
than the request. Its segments' memory knows its own work, and is asked before a block is taken.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport SIZE_MAX, UINT64_MAX
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue

from .linked_list cimport PyList_Append


cdef enum:
    PATIENCE = 32  # Keeps the cost of a search flat when thousands of idle segments are too large to split.


include "blocks.pxi"


cdef class WholeMemory:
    """The memory of a segment that is never cut. A back end's subclass sees the work that is queued on it."""

    cdef bint is_free_for(self, size_t queue, bint is_queue_named, bint may_wait) noexcept:
        """Whether a request can have it. It runs no Python.

        `queue` is the address of the request's queue if that runs in order, or else 0. With `may_wait`, the
        new owner accepts that its work will wait for the old owner's.
        """
        return False

    cdef object handle(self, allocation):
        """A new handle for the program, which holds the allocation."""
        raise NotImplementedError

    cdef bint copy_now(self, allocation, void *host, size_t offset, size_t nbytes, bint is_upload) except -1:
        """Copy on the allocation's own queue, which runs in order, and wait. Says whether it did."""
        return False

    cdef int disown(self) except -1:
        """The buffer has closed or died, so only handles hold the allocation from here on."""
        return 0

    cdef void end_lease(self, int closed_at) noexcept:
        """The allocation was freed. `closed_at` is the number of a `CallSite`, or 0. It runs no Python."""

    # In a pool that spills, the buffer is not among the holders, which therefore come and go.

    cdef int keep_for_holders(self, allocation) except -1:
        """If anything holds this memory, make that hold the allocation too. It runs no Python."""
        return 0

    cdef bint end_idle_lease(self) noexcept:
        """End the lease, unless something holds the memory or is enqueuing work. It runs no Python."""
        return True


@cython.final
@cython.no_gc
cdef class Segment:
    """`unit` is the request that it was fetched for. `recurring` is a mark that the policy can search by."""

    def __init__(self, memory, size_t size, size_t unit, bint recurring=False):
        self.memory, self.size, self.unit, self.recurring = memory, size, unit, recurring
        self.link.owner = self.idle_link.owner = <void *>self


cdef class FreeList:
    """`queue_id` is the ``id`` of the library's queue object, which a subclass must keep alive.

    `queue_address` is the driver's own handle, for `WholeMemory`. `may_capture` says that the queue can
    record a CUDA graph.
    """

    def __init__(self, bint reusable, size_t queue_id=0, bint may_capture=False, size_t queue_address=0):
        self.set_class_count(MAX_CLASSES if reusable else 1)
        if reusable:
            self.bins = <Block **>PyMem_Calloc(BIN_COUNT, sizeof(Block *))
            if self.bins == NULL:
                raise MemoryError
        self.reusable, self.queue_id, self.may_capture = reusable, queue_id, may_capture
        self.queue_address = queue_address
        self.link.owner = <void *>self

    def __dealloc__(self):
        PyMem_Free(self.bins)

    cdef int set_class_count(self, size_t count) except -1:
        self.small.set_class_count(count)
        self.large.set_class_count(count)
        return 0


cdef class BlockPool:
    """Requests under `small_size` have segments of their own.

    A larger request splits a segment whose `unit` is at most `busy_ratio` times its size, or `idle_ratio`
    times if the segment is idle, and at most `max_surplus` bytes more than its size.
    A whole segment serves a request of down to half its size, while the `surplus` of all those in use stays
    within `max_surplus`.
    It reserves up to `limit` bytes, and `allowance` more for the sanitizer's guards.
    """

    def __init__(self, DeviceTotals totals not None):
        self.totals = totals
        self.ready = FreeList(False)
        self.ready.set_class_count(MAX_CLASSES)
        self.limit = self.max_surplus = SIZE_MAX >> 1
        self.slack = self.busy_ratio = self.idle_ratio = 1

    def __dealloc__(self):
        cdef Block *block
        while self.spares != NULL:
            block, self.spares = self.spares, self.spares.below
            del block
        # Only empty lists can be left, as `totals` keeps a pool alive while it has a segment.
        _unlink_all(&self.reusable_lists)
        _unlink_all(&self.pending_lists)

    @classmethod
    def __class_getitem__(cls, item):
        return cls

    cpdef size_t ceiling(self, size_t size) noexcept:
        """The most to reserve with one more block in use: `slack` times its peak, plus `headroom`."""
        return <size_t>(self.slack * max(self.peak, self.in_use - self.surplus + size)) + self.headroom

    cdef Fit usual_fit(self, size_t size) noexcept:
        cdef Fit fit = any_fit(size, size < self.small_size, SIZE_MAX)
        fit.patience = PATIENCE
        if self.keeps_whole:
            fit.whole = fit.may_wait = True
            fit.max_idle_unit = size + min(size, self.max_surplus - min(self.surplus, self.max_surplus))
        elif not fit.small:
            fit.max_busy_unit = min(size * self.busy_ratio, size + self.max_surplus)
            fit.max_idle_unit = min(size * self.idle_ratio, size + self.max_surplus)
        return fit

    cdef Block *take_whole(self, FreeList own, size_t size, bint is_queue_named, bint may_wait) noexcept:
        cdef Fit fit = self.usual_fit(size)
        fit.queue = own.queue_address if own.reusable else 0
        fit.is_queue_named, fit.may_wait = is_queue_named, may_wait
        return self.take_fitting(own, &fit)

    cdef Block *take_block(self, FreeList own, size_t size) noexcept:
        """A block that the queue of `own` can use at once: from its bin, or else the best fit."""
        cdef Block **bin
        cdef Block *block
        if own.reusable:
            bin = _bin(own, size)
            block = bin[0]
            if block != NULL and block.size == size:
                bin[0] = block.below
                block.age.unlink()
                return _occupy(self, block)
        return self.take_best_fit(own, size)

    cdef Block *take_best_fit(self, FreeList own, size_t size) noexcept:
        # Small blocks stay in their bins while there is other room. Large ones are worth merging now.
        _flush(self, own, &own.binned_large)
        cdef Fit fit = self.usual_fit(size)
        cdef Block *block = self.take_fitting(own, &fit)
        if block == NULL and not own.binned_small.alone():
            _flush(self, own, &own.binned_small)
            block = self.take_fitting(own, &fit)
        return block

    cdef Block *take_fitting(self, FreeList own, Fit *fit) noexcept:
        """The best fit in the ready list and in `own`, leaving the bins alone."""
        cdef Block *best = _find(self.ready, fit)
        cdef Block *other = _find(own, fit) if own.reusable else NULL
        if best == NULL or (other != NULL and fits_better(other, best)):
            best = other
        return best if best == NULL else _cut(self, best, fit.size)

    cdef Block *take_from(self, FreeList source, Fit *fit) noexcept:
        cdef Block *block = _find(source, fit)
        return block if block == NULL else _cut(self, block, fit.size)

    cdef Block *add_segment(self, Segment segment, size_t size) except? NULL:
        """Put a new segment on the books and take its first `size` bytes, unless it passes the limit."""
        if self.reserved + segment.size > self.limit + self.allowance:
            return NULL
        self.totals.pools[self] = None
        Py_INCREF(segment)
        self.segment_count += 1
        segment.pool, segment.number = <void *>self, self.segment_count
        segment.small = segment.unit < self.small_size
        self.segments.append(segment.link)
        self.reserved += segment.size
        self.totals.reserved += segment.size
        self.totals.driver_allocs += 1
        segment.first = _new_block(self, segment, 0, segment.size)
        _insert(self, segment.first, self.ready)
        return _cut(self, segment.first, min(size, segment.size))

    cdef void give_block(self, Block *block, FreeList target) noexcept:
        """Take back a block, on which the queues that `target` stands for may still have work."""
        self.in_use -= block.size
        self.surplus -= block.surplus
        block.surplus = 0
        (<Segment>block.segment).add_users(-1)
        if (<Segment>block.segment).users == 0:
            self.idle.append((<Segment>block.segment).idle_link)
        if self.keeps_whole or not target.reusable:
            _insert(self, block, target)
            return
        cdef Block **bin = _bin(target, block.size)
        if bin[0] != NULL and bin[0].size != block.size:
            _flush_bin(self, target, bin)
        block.below, bin[0] = bin[0], block
        block.free_list, block.binned = <void *>target, True
        if block.size < self.small_size:
            target.binned_small.append(block.age)
        else:
            target.binned_large.append(block.age)
        _enlist(self, target)

    cdef void give_quiet_block(self, Block *block) noexcept:
        """Take back a block that has no work left on it."""
        self.give_block(block, self.ready)
        _remove(block)
        _merge_and_insert(self, block, self.ready)

    def flush(self, FreeList source not None):
        """Empty a list's bins, so that its `stamp` covers every block in it."""
        _flush_all(self, source)

    def advance(self, FreeList source not None, uint64_t stamp):
        """Make ready the blocks that joined `source` up to `stamp`, as their work is done."""
        cdef Block *block
        while not source.by_age.alone():
            block = <Block *>source.by_age.next.owner
            if block.stamp > stamp:
                break
            _remove(block)
            _merge_and_insert(self, block, self.ready)

    def reusable_free_lists(self):
        """The queues' own lists that hold a block."""
        return _occupied(&self.reusable_lists, -1)

    def pending_free_lists(self, Py_ssize_t most=-1):
        """The pending lists that hold a block, oldest first."""
        return _occupied(&self.pending_lists, most)

    def find_waiting(self, size_t size, FreeList own=None):
        """A list with a block that fits, other than `own` and the ready one. Pending and older ones first."""
        cdef Fit fit = self.usual_fit(size)
        cdef Link *heads[2]
        cdef Link *link
        heads[0], heads[1] = &self.pending_lists, &self.reusable_lists
        for index in range(2):
            link = heads[index].next
            while link != heads[index]:
                if link.owner != <void *>own and _find(<FreeList>link.owner, &fit) != NULL:
                    return <FreeList>link.owner
                link = link.next
        return None

    def idle_segments(self, size_t nbytes=SIZE_MAX, FreeList quiet_for=None):
        """Segments with no block in use, smallest first, until they add up to `nbytes`.

        With `quiet_for`, only those on which no other queue than that list's can have work.
        """
        cdef list found = []
        cdef priority_queue[pair[pair[size_t, size_t], size_t]] largest_first
        cdef Segment segment
        cdef size_t total = 0
        cdef Link *link = self.idle.next
        while link != &self.idle:
            segment = <Segment>link.owner
            if quiet_for is None or _is_quiet(self, segment, quiet_for):
                # The keys are inverted, so that the smallest and then the oldest comes out first.
                largest_first.push(
                    pair[pair[size_t, size_t], size_t](
                        pair[size_t, size_t](~segment.size, ~segment.number), <size_t>link.owner
                    )
                )
            link = link.next
        while total < nbytes and not largest_first.empty():
            segment = <Segment><void *>largest_first.top().second
            largest_first.pop()
            found.append(segment)
            total += segment.size
        return found

    def oldest_whole_segments(self, size_t nbytes, FreeList own not None):
        """Those that have been idle longest, until they add up to `nbytes`.

        It leaves out those that the queue of `own` could not use at once, and puts them last for the next
        call.
        """
        cdef list found = []
        cdef Segment segment
        cdef size_t total = 0, passed = 0, queue = own.queue_address if own.reusable else 0
        cdef Link busy
        cdef Link *link = self.idle.next
        while link != &self.idle and total < nbytes and passed <= PATIENCE:
            segment, link = <Segment>link.owner, link.next
            memory = <WholeMemory>segment.memory
            if _is_quiet(self, segment, own) and memory.is_free_for(queue, False, False):
                found.append(segment)
                total += segment.size
            else:
                segment.idle_link.unlink()
                busy.append(segment.idle_link)
                passed += 1
        while not busy.alone():
            link = busy.next
            link.unlink()
            self.idle.append(link[0])
        return found

    def remove_segment(self, Segment segment not None, list waits_for not None):
        """Take a segment off the books if it is still idle, and say whether it was.

        `waits_for` receives the lists that its blocks were in: their work may still use the memory.
        """
        cdef Block *block = segment.first
        cdef Block *after
        if segment.pool != <void *>self or segment.users:
            return False
        while block != NULL:
            if block.binned:  # Flushing merges blocks, so the walk starts again.
                _flush_all(self, <FreeList>block.free_list)
                block = segment.first
            else:
                block = block.after
        block = segment.first
        while block != NULL:
            if block.free_list != <void *>self.ready:
                PyList_Append(waits_for, <PyObject *>block.free_list)
            block = block.after
        block = segment.first
        while block != NULL:
            after = block.after
            _remove(block)
            _recycle(self, block)
            block = after
        segment.first = NULL
        segment.pool = NULL
        segment.link.unlink()
        segment.idle_link.unlink()
        self.reserved -= segment.size
        self.totals.reserved -= segment.size
        # The caller holds both the segment and the pool, so neither dies here.
        Py_DECREF(segment)
        if self.segments.alone():
            del self.totals.pools[self]
        return True

# The pool's side of an allocation's life. allocation.pyx includes this file, because a pool and its
# allocations use each other's fields, and two modules could not do that without an import cycle.


@cython.final
cdef class NativePool(BlockPool):
    """A block pool whose blocks go to allocations, and are counted. It serves a cache hit by itself.

    `source` is the `MemorySource` of its segments, which also makes the library's handles. `policy` makes
    every decision: `PoolPolicy` in allocation.pyi states all that is asked of it. `owner` is only kept, so
    that a buffer can find its context.

    `has_limit` says that `limit` is below the device's size. The sanitizer's freed blocks wait in
    `quarantined`.

    With `spills`, its buffers keep no handle of their own, so a keepalive shows that one is in use. The
    others are `movable`, oldest first. Their blocks have `movable_bytes`, without any guards.
    """

    def __init__(self, DeviceTotals totals, source, policy, owner=None, bint spills=False):
        BlockPool.__init__(self, totals)
        self.process = totals.process
        self.source, self.policy, self.owner = source, policy, owner
        self.rounding, self.device_index = source.alignment - 1, source.index
        self.current_device, self.current_queue = source.current_index, source.current_queue
        self.wrap, self.capture_probe = source.wrap, source.capture_probe
        self.is_observed = source.is_observed
        self.caching, self.spills = True, spills
        self.known_lists, self.aliases, self.quarantined = {}, {}, {}

    def allocations(self):
        return add_owners(owners(&self.members), &self.movable)

    def refuse_requests(self):
        self.closed = True
        for own in self.known_free_lists():
            self.forget_queue(own)

    def remember_queue(self, FreeList own not None, handle):
        """Serve requests for this list's queue from now on, without asking the policy.

        `handle` is what a request named: None for the default, or the library's object. The program may have
        several objects for one queue. Of those that are not the list's own, the latest is remembered.
        """
        if self.closed:
            return
        self.known_lists[own.queue_id] = own
        if handle is None:
            self.default_list = own
        elif id(handle) != own.queue_id:
            previous = self.aliases.pop(own, None)
            self.known_lists.pop(id(previous), None)
            self.aliases[own], self.known_lists[id(handle)] = handle, own

    def known_free_lists(self):
        return list(self.known_lists.values())

    def forget_queue(self, FreeList own not None):
        if self.last_list is own:
            self.last_list = None
        if self.default_list is own:
            self.default_list = None
        alias = self.aliases.pop(own, None)
        self.known_lists.pop(id(alias), None)
        self.known_lists.pop(own.queue_id, None)

    cdef bint is_on_current_device(self) except -1:
        index = self.current_device()
        return index is self.device_index or index == self.device_index

    cdef FreeList known_list(self, queue):
        cdef FreeList own = self.last_list
        if own is None or own.queue_id != <size_t><void *>queue:
            own = self.known_lists.get(<size_t><void *>queue)
            if own is not None:
                self.last_list = own
        return own

    cdef Allocation request(self, size_t nbytes, queue, CallSite site, label, State state):
        """A new allocation for `queue`, or for the default queue, that will enter `state` once served."""
        cdef Allocation allocation = Allocation.__new__(Allocation)
        allocation.pool, allocation.site, allocation.label = self, site, label
        allocation.nbytes, allocation.first_state = nbytes, state
        if self.process.forked:
            raise fork_error()
        if queue is None and self.current_queue is not None:
            self._set_queue(allocation, self.current_queue(self.device_index), True)
        else:
            self._set_queue(allocation, queue, queue is None)
        allocation.totals = totals_for(self.totals, site, label)
        if self.process.stacks is not None:
            allocation.stack_totals = self.process.stacks.current(site, self.totals, None, 0)
        if self.process.capture_stack is not None:
            allocation.stack = self.process.capture_stack()
        return allocation

    cdef inline int _set_queue(self, Allocation allocation, queue, bint is_default) except -1:
        """Find the queue's free list, and raise if a CUDA graph is being captured there."""
        if queue is None:
            allocation.free_list = self.default_list
        else:
            allocation.free_list = self.known_list(queue)
            allocation.queue = queue
        if allocation.free_list is None:
            allocation.free_list = self.policy.find_free_list(self, queue)
        # The usual request skips even the probe: it is for CuPy's default stream, which cannot capture.
        # PyTorch has a current stream of its own, so with PyTorch every request is probed.
        if self.capture_probe is not None:
            if allocation.free_list.may_capture or not is_default or "torch" in _modules:
                if self.capture_probe(self.device_index, queue, is_default):
                    self.policy.refuse_in_capture(self, allocation.free_list)
        return 0

    cdef inline int serve(self, Allocation allocation, error) except -1:
        """Give a new allocation its block, or raise `error`."""
        cdef size_t size = self._size_for(allocation)
        cdef bint is_guarded = self.process.sanitizer is not None and size != 0 and not self.totals.on_host
        cdef Block *block = self._take(allocation, size) if size and not is_guarded else NULL
        cdef bint served = self._attach(allocation, block)
        if served and self.process.observer is None:
            return 0
        return self._serve_slowly(allocation, error, is_guarded, served)

    cdef int _serve_slowly(self, Allocation allocation, error, bint is_guarded, bint served) except -1:
        try:
            if is_guarded or self.spills:
                # The block must stay until it is ready, even if another thread closes the pool or spills.
                keepalive = allocation.keepalive()
            if is_guarded:
                self.process.sanitizer(self, allocation, error)
            elif not served:
                self.policy.refill(self, allocation, error)
            self.process.observe(allocation.stack_totals)
        except BaseException:
            # The caller never gets this allocation, but the error's traceback may keep it for long.
            if allocation.state == State.NEW:
                self.allowance -= allocation.padding
                allocation.state, allocation.free_list, allocation.queue = State.FREED, None, None
            elif allocation.state != State.FREED:
                allocation._free(False, False)
            raise
        return 0

    # The policy's ways to serve an allocation. Each says whether it did.

    def take(self, Allocation allocation not None):
        """The best fit that is ready for the allocation's queue."""
        cdef size_t size = self._size_for(allocation)
        return self._attach(allocation, self._take(allocation, size) if size else NULL)

    def take_busy(self, Allocation allocation not None):
        """As `take`, for a whole segment whose work the new owner's will have to wait for."""
        cdef size_t size = self._size_for(allocation)
        cdef Block *block = self.take_whole(allocation.free_list, size, False, True) if size else NULL
        return self._attach(allocation, block)

    def take_splitting(self, Allocation allocation not None, size_t max_unit, bint recurring_only):
        """As `take`, from a large segment that was fetched for up to `max_unit` bytes."""
        cdef size_t size = self._size_for(allocation)
        cdef Fit fit = any_fit(size, False, max_unit)
        fit.recurring_only = recurring_only
        return self._attach(allocation, self.take_fitting(allocation.free_list, &fit) if size else NULL)

    def take_anywhere(self, Allocation allocation not None):
        """As `take`, from any segment at all."""
        if self.take(allocation) or self.take_splitting(allocation, SIZE_MAX, False):
            return True
        cdef size_t size = self._size_for(allocation)
        cdef Fit fit = any_fit(size, True, SIZE_MAX)
        return self._attach(allocation, self.take_fitting(allocation.free_list, &fit) if size else NULL)

    def take_behind(self, Allocation allocation not None, FreeList source not None, uint64_t stamp):
        """A block that joined `source` up to `stamp`. The allocation's queue must wait for that work."""
        cdef size_t size = self._size_for(allocation)
        cdef Fit fit = self.usual_fit(size)
        fit.max_stamp = stamp
        return self._attach(allocation, self.take_from(source, &fit) if size else NULL)

    def take_new(self, Allocation allocation not None, Segment segment not None):
        """The start of a new segment, which joins the pool unless that would pass the limit."""
        if segment.pool != NULL or segment.size < allocation.nbytes + allocation.padding:
            raise ValueError("the segment is in use already, or too small.")
        cdef size_t size = self._size_for(allocation)
        return self._attach(allocation, self.add_segment(segment, size) if size else NULL)

    def end_quarantine(self, Allocation allocation not None, FreeList target not None):
        """Give a freed allocation's block to `target`, unless another thread was first."""
        previous = self.quarantined.pop(allocation, None)
        if previous is not None:
            self.give_block(allocation.block, target)
            allocation.block = NULL
            self.allowance -= allocation.padding
            self.policy.after_free(self, target)

    cdef inline Block *_take(self, Allocation allocation, size_t size) noexcept:
        if not self.keeps_whole:
            return self.take_block(allocation.free_list, size)
        cdef bint is_queue_named = allocation.queue is not None and allocation.first_state == State.OPEN
        return self.take_whole(allocation.free_list, size, is_queue_named, False)

    cdef inline size_t _size_for(self, Allocation allocation) except? 0:
        """Get ready to take a block, and return its size. A closed pool takes none."""
        if allocation.state != State.NEW:
            raise ValueError("the allocation was served already.")
        self.prepare()
        return 0 if self.closed else (allocation.nbytes + allocation.padding + self.rounding) & ~self.rounding

    cdef inline bint _attach(self, Allocation allocation, Block *block) except -1:
        cdef bint served = block != NULL or (allocation.nbytes == 0 and not self.closed)
        if served and allocation.first_state == State.RETURNING:
            allocation.block, allocation.state = block, State.RETURNING
        elif served:
            allocation.block = block
            _put_on_the_books(allocation, &self.members, allocation.first_state)
            allocation.totals.count_in_use(1, allocation.nbytes)
            allocation._set_movable(self.spills and block != NULL and allocation._keepalive == NULL)
        return served


cdef object PLAIN_BYTES = 1 << 40  # Anything up to this needs no check.


@cython.final
cdef class Allocator:
    """A pool as the callable that PyOpenCL and CuPy take.

    Its results own their memory, and are ordered on `queue`, or on the default queue if that is None.

    `successor()` gives the pool that serves once this one has closed, or on another device. `error` is
    raised when memory runs out.
    """

    cdef NativePool _pool
    cdef object _queue, _successor, _error

    def __init__(self, NativePool pool not None, queue, successor, error):
        self._pool, self._queue, self._successor, self._error = pool, queue, successor, error

    def __call__(self, nbytes):
        if type(nbytes) is not int or not 0 <= nbytes <= PLAIN_BYTES:
            nbytes = self._pool.policy.layout(nbytes, "u1")[2]
        if self._pool.is_current():
            try:
                return self._serve(self._pool, nbytes)
            except ReleasedError:  # Another thread closed the pool during this call.
                pass
        return self._serve(self._successor(), nbytes)

    cdef _serve(self, NativePool pool, size_t nbytes):
        cdef Allocation allocation = pool.request(
            nbytes, self._queue, pool.process.sites.user(), None, State.HELD
        )
        if nbytes == 0:  # CuPy asks for these often, and there is nothing to track.
            return pool.wrap(allocation, None)
        cdef Keepalive keepalive = allocation.keepalive()
        pool.serve(allocation, self._error)
        # On CUDA its handle has a loan, which sees to the current stream.
        allocation.exposed = not pool.is_observed and pool.current_queue is None
        return pool.wrap(allocation, keepalive)

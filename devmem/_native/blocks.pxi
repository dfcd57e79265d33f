# Finding, cutting, merging and binning single blocks. block_pool.pyx includes this file, so that these steps
# are inlined. None of them can fail, and none runs Python.


cdef inline Block **_bin(FreeList source, size_t size) noexcept:
    return &source.bins[(<uint64_t>size * 0x9E3779B97F4A7C15ULL) >> 56]  # Fibonacci hashing, to 8 bits.


cdef inline FreeIndex *_index(FreeList source, bint small) noexcept:
    return &source.small if small else &source.large


cdef inline Block *_find(FreeList source, Fit *fit) noexcept:
    if source.by_age.alone():
        return NULL
    if fit.whole:
        return _find_whole(source, fit)
    cdef FreeIndex *index = _index(source, fit.small)
    cdef Block *block = index.smallest(fit.size)
    cdef size_t passed = 0, max_unit
    while block != NULL and passed <= fit.patience:
        max_unit = fit.max_busy_unit if (<Segment>block.segment).users else fit.max_idle_unit
        if (
            (<Segment>block.segment).unit <= max_unit
            and block.stamp <= fit.max_stamp
            and ((<Segment>block.segment).recurring or not fit.recurring_only)
        ):
            return block
        block = index.next(block)
        passed += 1
    return NULL


cdef uint64_t _last_place = UINT64_MAX >> 1  # Above every segment's number.


cdef Block *_find_whole(FreeList source, Fit *fit) noexcept:
    """A busy block moves behind the others of its size, so that the next search starts with those."""
    global _last_place
    cdef Block *busy[PATIENCE]
    cdef Block *found = NULL
    cdef Block *block = source.large.smallest(fit.size)
    cdef size_t index, passed = 0
    while block != NULL and block.size <= fit.max_idle_unit and passed < PATIENCE:
        if block.stamp <= fit.max_stamp and (<WholeMemory>(<Segment>block.segment).memory).is_free_for(
            fit.queue, fit.is_queue_named, fit.may_wait
        ):
            found = block
            break
        busy[passed], block = block, source.large.next(block)
        passed += 1
    for index in range(passed):
        source.large.remove(busy[index])
        _last_place += 1
        busy[index].segment_number = _last_place
        source.large.add(busy[index])
    return found


cdef Block *_cut(BlockPool pool, Block *block, size_t size) noexcept:
    """Put the first `size` bytes of a free block to use. The rest keeps its list and its age."""
    if block.size == size or pool.keeps_whole:
        _remove(block)
        block.surplus = block.size - size
        pool.surplus += block.surplus
        return _occupy(pool, block)
    cdef FreeIndex *index = _index(<FreeList>block.free_list, (<Segment>block.segment).small)
    cdef Block *front = _new_block(pool, <Segment>block.segment, block.offset, size)
    front.before, front.after = block.before, block
    if block.before == NULL:
        (<Segment>block.segment).first = front
    else:
        block.before.after = front
    block.before = front
    index.remove(block)
    block.offset += size
    block.size -= size
    index.add(block)
    return _occupy(pool, front)


cdef inline Block *_occupy(BlockPool pool, Block *block) noexcept:
    block.free_list, block.binned = NULL, False
    (<Segment>block.segment).add_users(1)
    (<Segment>block.segment).idle_link.unlink()
    pool.in_use += block.size
    pool.peak = max(pool.peak, pool.in_use - pool.surplus)
    return block


cdef inline void _insert(BlockPool pool, Block *block, FreeList target) noexcept:
    target.stamp += 1
    block.free_list, block.binned, block.stamp = <void *>target, False, target.stamp
    target.by_age.append(block.age)
    _index(target, (<Segment>block.segment).small).add(block)
    if target is not pool.ready:
        _enlist(pool, target)


cdef inline void _remove(Block *block) noexcept:
    _index(<FreeList>block.free_list, (<Segment>block.segment).small).remove(block)
    block.age.unlink()


cdef void _merge_and_insert(BlockPool pool, Block *block, FreeList target) noexcept:
    """Add a block to the ready list or a reusable one, merged with each neighbour that can wait with it.

    A ready block that merges with a queue's block joins that queue's list. Pending blocks never merge,
    so that each becomes ready as soon as its own events pass.
    """
    cdef void *merged = _joint_list(pool, <void *>target, block.after)
    if merged != NULL:
        target = <FreeList>merged
        _remove(block.after)
        _absorb_next(pool, block)
    merged = _joint_list(pool, <void *>target, block.before)
    if merged != NULL:
        target = <FreeList>merged
        block = block.before
        _remove(block)
        _absorb_next(pool, block)
    _insert(pool, block, target)


cdef inline void *_joint_list(BlockPool pool, void *own, Block *neighbour) noexcept:
    """The list for a block of `own` and its neighbour together, or NULL if they cannot merge."""
    if neighbour == NULL or neighbour.free_list == NULL or neighbour.binned:
        return NULL
    if neighbour.free_list == own or neighbour.free_list == <void *>pool.ready:
        return own
    if own == <void *>pool.ready and (<FreeList>neighbour.free_list).reusable:
        return neighbour.free_list
    return NULL


cdef inline void _absorb_next(BlockPool pool, Block *block) noexcept:
    cdef Block *absorbed = block.after
    block.size += absorbed.size
    block.after = absorbed.after
    if block.after != NULL:
        block.after.before = block
    _recycle(pool, absorbed)


cdef void _flush_bin(BlockPool pool, FreeList source, Block **bin) noexcept:
    cdef Block *block
    while bin[0] != NULL:
        block, bin[0] = bin[0], bin[0].below
        block.age.unlink()
        _merge_and_insert(pool, block, source)


cdef inline void _flush(BlockPool pool, FreeList source, Link *binned) noexcept:
    while not binned.alone():
        _flush_bin(pool, source, _bin(source, (<Block *>binned.next.owner).size))


cdef void _flush_all(BlockPool pool, FreeList source) noexcept:
    _flush(pool, source, &source.binned_large)
    _flush(pool, source, &source.binned_small)


cdef bint _is_quiet(BlockPool pool, Segment segment, FreeList own) noexcept:
    cdef Block *block = segment.first
    while block != NULL:
        if block.free_list != <void *>pool.ready and not (own.reusable and block.free_list == <void *>own):
            return False
        block = block.after
    return True


cdef inline Block *_new_block(BlockPool pool, Segment segment, size_t offset, size_t size) noexcept:
    cdef Block *block = pool.spares
    pool.spares = block.below
    block.segment, block.segment_number = <void *>segment, segment.number
    block.offset, block.size = offset, size
    block.before = block.after = NULL
    return block


cdef inline void _recycle(BlockPool pool, Block *block) noexcept:
    block.below, pool.spares = pool.spares, block


cdef inline void _enlist(BlockPool pool, FreeList target) noexcept:
    """Blocks point to their list without a reference, so the pool holds one until it finds the list empty."""
    if target.link.alone():
        Py_INCREF(target)
        if target.reusable:
            pool.reusable_lists.append(target.link)
        else:
            pool.pending_lists.append(target.link)


cdef list _occupied(Link *head, Py_ssize_t most):
    """Up to `most` lists that hold a block. The pool lets go of the empty ones that it meets."""
    cdef list found = [], empty = []
    cdef FreeList source
    cdef Link *link = head.next
    while link != head and len(found) != most:
        source, link = <FreeList>link.owner, link.next
        if source.by_age.alone() and source.binned_small.alone() and source.binned_large.alone():
            empty.append(source)  # It dies with this list, after the walk.
            source.link.unlink()
            Py_DECREF(source)
        else:
            found.append(source)
    return found


cdef void _unlink_all(Link *head) noexcept:
    cdef void *source
    while not head.alone():
        source = head.next.owner
        head.next.unlink()
        Py_XDECREF(<PyObject *>source)

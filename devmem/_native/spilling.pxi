# The steps by which an open allocation gives up its block, and gets one again. `_core/pools/spilling.py`
# makes the copies between them. allocation.pyx includes this file.
#
# Other threads run during a copy, and may use the buffer or close it. Each use adds one to the allocation's
# `uses`. So a step that finds the same number as at the start knows that the copy is still good.


def claim_oldest(NativePool pool not None):
    """The keepalive and the `uses` of the movable allocation that was used longest ago, or None."""
    if pool.movable.alone():
        return None
    cdef Allocation allocation = <Allocation>pool.movable.next.owner
    cdef long long uses = allocation.uses
    return allocation.keepalive(), uses


def end_lease(Allocation allocation not None, long long uses):
    """From now on the observer refuses a kernel's saved argument. Says no if the buffer is in use."""
    return allocation.state == State.OPEN and allocation.uses == uses and _end_idle_lease(allocation)


cdef bint _end_idle_lease(Allocation allocation) except -1:
    if allocation.leased is None:
        return True
    if not allocation.leased.end_idle_lease():
        allocation.leased.keep_for_holders(allocation)
        return False
    allocation.leased = None  # Its segment keeps it, so no destructor runs.
    return True


def leave_device(Allocation allocation not None, long long uses, host_copy not None):
    """Swap its block, on which no work is left, for `host_copy`. Says no if the buffer has been used."""
    cdef NativePool pool = allocation.pool
    if not allocation.is_movable or allocation.uses != uses or allocation.totals.device is not pool.totals:
        return False
    if not _end_idle_lease(allocation):
        return False
    allocation._set_movable(False)
    pool.give_quiet_block(allocation.block)
    pool.allowance -= allocation.padding
    allocation.block = NULL
    allocation.front = allocation.padding = 0
    allocation.host_copy = host_copy
    allocation._count_spilled(1)
    allocation.guards = None
    return True


def reserve_block(Allocation spilled not None, FreeList own not None, error):
    """The keepalive of a `RETURNING` allocation, whose block suits the queue of `own`. Or raise `error`."""
    cdef Allocation returning = Allocation.__new__(Allocation)
    returning.pool, returning.site, returning.label = spilled.pool, spilled.site, spilled.label
    returning.nbytes, returning.totals, returning.free_list = spilled.nbytes, spilled.totals, own
    returning.first_state = State.RETURNING
    cdef Keepalive keepalive = returning.keepalive()
    spilled.pool.serve(returning, error)
    return keepalive


def return_to_device(Allocation spilled not None, Allocation returning not None, host_copy not None):
    """Take the block that `host_copy` was uploaded to. Says no if that is no longer the buffer's content."""
    if spilled.host_copy is not host_copy or returning.state != State.RETURNING:
        return False
    if not _end_idle_lease(returning):
        return False
    spilled.block, spilled.front, spilled.padding = returning.block, returning.front, returning.padding
    spilled.guards, spilled.host_copy = returning.guards, None  # The caller keeps the copy.
    returning.block = NULL
    returning.state, returning.guards = State.FREED, None
    spilled._count_spilled(-1)
    spilled.totals.device.note_rise()
    spilled._set_movable(spilled._keepalive == NULL)
    return True

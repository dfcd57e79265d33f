"""The two hooks in Python that are needed besides the observer. Every temporary passes them."""

from libc.stdint cimport uint64_t

from ..._native.allocation cimport Allocation, Keepalive, State, NativePool, track_external
from ..._native.block_pool cimport Segment
from ..._native.counters cimport ProcessTotals
from ..._backends.opencl.observer.native cimport ObservedMemory, count_devmem_calls

from ..._core import ledger as _books
from ..._backends.opencl.observing import AllocatorOutOfMemoryError


cdef ProcessTotals process = _books.ledger
cdef str TAG = _books.KEEPALIVE_ATTRIBUTE


cdef enum:
    # Places among the arguments of an array's constructor.
    ALLOCATOR = 4
    DATA = 5


def pooled_buffer(NativePool pool not None, queue, size_t nbytes, uint64_t flags):
    """A plain ``cl.Buffer`` from the pool, for a program that asked the driver for one.

    That program orders its queues by itself, so the buffer has no own queue for others to wait for.
    """
    cdef Allocation allocation = pool.request(nbytes, queue, process.sites.user(), None, State.HELD)
    cdef Keepalive keepalive = allocation.keepalive()
    pool.serve(allocation, AllocatorOutOfMemoryError)
    cdef ObservedMemory memory = (<Segment>allocation.block.segment).memory
    memory.open_lease(allocation, flags, False)
    return memory.handle(allocation)


def array_constructor(original, hooks):
    """Stands for ``Array.__init__``, which alone knows an array's queue, shape and dtype."""

    def construct(array, *args, **kwargs):
        is_new = (args[DATA] if len(args) > DATA else kwargs.get("data")) is None
        is_plain = is_new and (args[ALLOCATOR] if len(args) > ALLOCATOR else kwargs.get("allocator")) is None
        if is_new and process.diverts(is_plain):
            return hooks.construct_pooled(original, array, args, kwargs, is_plain)
        original(array, *args, **kwargs)
        if is_plain:
            hooks.count_fresh(array)

    return construct


def pool_method(original, hooks, dict accounts not None):
    """Stands for a method by which one of PyOpenCL's pools gives out memory. Its hits never reach OpenCL.

    This counts a plain request to a pool whose id is in `accounts`, and leaves all others to `hooks`.
    """

    def allocate(pool, *args, **kwargs):
        count_devmem_calls(1)  # What the pool fetches is its cache, and not yet the program's.
        try:
            made = original(pool, *args, **kwargs)
        except Exception as error:
            hooks.pool_failed(pool, error, args, kwargs)
            raise
        finally:
            count_devmem_calls(-1)
        account = accounts.get(id(pool))
        if account is None or len(args) != 1 or not process.only_counts(False):
            return hooks.from_pool(pool, made, args, kwargs)
        if args[0] and made is not None:
            setattr(made, TAG, track_external(account, args[0]))
        return made

    return allocate

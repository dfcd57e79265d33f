"""Stands in front of CuPy's allocator, and counts. It is compiled because every temporary passes it."""

from cupy.cuda import BaseMemory, MemoryPointer, MemoryPool, runtime
from cupy.cuda.memory import PooledMemory

cimport cython

from ..._native.allocation cimport track_external
from ..._native.counters cimport ProcessTotals
from ..._native.slots cimport get_field

from ..._backends.cuda import cupy_pools
from ..._backends.cuda.pointer import PoolMemory
from ..._core import ledger as _books


class WatchedMemory(BaseMemory):
    """Stands for another allocator's memory, which takes no weak reference, and frees it by dying."""

    __slots__ = ("keepalive", "real")

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "real"), name)


cdef enum:
    LARGE = 1 << 20
    RECENT = 1021

cdef ProcessTotals process = _books.ledger
cdef str TAG = _books.KEEPALIVE_ATTRIBUTE
cdef object pool_memory = PoolMemory, watched_memory = WatchedMemory, pending = cupy_pools.pending
# The fields' descriptors, which save a search of the class for each use.
cdef object MEM = MemoryPointer.mem, ADDRESS = MemoryPointer.ptr, DEVICE = MemoryPointer.device_id


@cython.final
cdef class Watcher:
    """An allocator that passes each request on unchanged, and puts the result on the books.

    `tracker` has the ledger's `accounts` by device number, and hears of failures and of a pool that grew.
    It may also divert a request, or refuse it.
    `inner` is the program's allocator, `allocate` calls it, and `pool` is its CuPy pool if it has one.
    """

    cdef readonly object inner
    cdef object _allocate, _tracker, _pool
    cdef dict _accounts
    cdef bint _can_tag
    cdef size_t _addresses[RECENT]  # Those that it gave out lately, each in a slot that the address picks.

    def __init__(self, inner, allocate, pool, tracker):
        self._allocate = allocate
        self.inner, self._pool, self._tracker, self._accounts = inner, pool, tracker, tracker.accounts
        # CuPy's own pool makes a new object for each request. If it takes attributes, it needs no wrapper.
        self._can_tag = type(pool) is MemoryPool and PooledMemory.__dictoffset__ != 0

    def __call__(self, size):
        cdef size_t address, nbytes = size
        if not process.only_counts(True):
            if (pointer := self._tracker.intercept(self.inner, self._pool, size)) is not None:
                return pointer
        try:
            is_large = self._pool is not None and nbytes >= LARGE
            pointer = self._ask_pool(size) if is_large else self._allocate(size)
        except Exception as error:
            self._tracker.failed(self._pool, size, error)
            raise
        if not nbytes:
            return pointer
        real = get_field(MEM, pointer)
        if not self._can_tag and (type(real) in (pool_memory, watched_memory) or hasattr(real, TAG)):
            return pointer  # It is on the books already.
        address, device = get_field(ADDRESS, pointer), get_field(DEVICE, pointer)
        account = self._accounts.get(device)
        if account is None and (account := self._tracker.account(device)) is None:  # The hooks were undone.
            return pointer
        if self._addresses[address % RECENT] != address and self._pool is not None:
            self._addresses[address % RECENT] = address
            self._tracker.note_stream(account)
        keepalive = track_external(account, nbytes, address)
        if self._can_tag:
            setattr(real, TAG, keepalive)
            return pointer
        memory = watched_memory()
        memory.ptr, memory.size, memory.device_id = real.ptr, real.size, device
        memory.real, memory.keepalive = real, keepalive
        return MemoryPointer(memory, address - real.ptr)

    cdef _ask_pool(self, size):
        """Pass on a large request, and tell the tracker if it made the pool grow."""
        device = runtime.getDevice()
        account = self._accounts.get(device) or self._tracker.account(device)
        if account is None:
            return self._allocate(size)
        before = self._pool.total_bytes() - pending[device]
        pending[device] += size
        try:
            pointer = self._allocate(size)
        finally:
            pending[device] -= size
        after = self._pool.total_bytes() - pending[device]
        if after != before:
            self._tracker.fetched(account, pointer.ptr, pointer.mem.size, after)
        return pointer

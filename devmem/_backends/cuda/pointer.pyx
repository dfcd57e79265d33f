"""CuPy pointers that tell devmem when their last user goes. One is made for every array."""

from cupy.cuda import BaseMemory, MemoryPool, runtime
from cupy.cuda import MemoryPointer as _MemoryPointer
from cupy.cuda.memory import PooledMemory

cimport cython
from cpython.object cimport PyObject_CallObject

from ..._native.allocation cimport Allocation, Keepalive, State, track_external
from ..._native.block_pool cimport Segment
from ..._native.counters cimport ProcessTotals
from ..._native.slots cimport instance_of

from ..._core import ledger as _books


cdef extern from *:
    """
    #define devmem_set(descriptor, owner, value) Py_TYPE(descriptor)->tp_descr_set(descriptor, owner, value)
    #define devmem_get(descriptor, owner) Py_TYPE(descriptor)->tp_descr_get(descriptor, owner, NULL)
    """
    int set_field "devmem_set"(descriptor, owner, value) except -1
    object get_field "devmem_get"(descriptor, owner)


class PoolMemory(BaseMemory):
    """A block of one of devmem's pools. Arrays, views and DLPack capsules all keep this alive."""

    __slots__ = ("keepalive", "loan")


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
cdef object MemoryPointer = _MemoryPointer
cdef object pool_memory = PoolMemory, watched_memory = WatchedMemory
# The fields' descriptors, which save a search of the class for each use.
cdef object PTR = PoolMemory.ptr, SIZE = PoolMemory.size, DEVICE_ID = PoolMemory.device_id
cdef object KEEPALIVE = PoolMemory.keepalive, LOAN = PoolMemory.loan
cdef object MEM = MemoryPointer.mem, ADDRESS = MemoryPointer.ptr, DEVICE = MemoryPointer.device_id


cdef inline _memory_of(Allocation allocation, Keepalive keepalive):
    cdef Segment segment
    memory = instance_of(pool_memory, ())
    if allocation.block != NULL:
        segment = <Segment>allocation.block.segment
        if segment.address == 0:
            segment.address = segment.memory.ptr
        set_field(PTR, memory, segment.address + allocation.block.offset + allocation.front)
        set_field(SIZE, memory, allocation.nbytes)
    set_field(DEVICE_ID, memory, allocation.pool.device_index)
    set_field(KEEPALIVE, memory, keepalive)
    return memory


def pointer_to(Allocation allocation not None, Keepalive keepalive):
    """A buffer's own pointer, or the one that a pool's allocator gives to the program."""
    memory = _memory_of(allocation, keepalive)
    if keepalive is not None and allocation.first_state == State.HELD:
        set_field(LOAN, memory, allocation.lend())
    return PyObject_CallObject(MemoryPointer, (memory, 0))


def lent_pointer(Keepalive keepalive not None, offset):
    """A pointer into a buffer, for the program."""
    memory = _memory_of(keepalive.allocation, keepalive)
    set_field(LOAN, memory, keepalive.allocation.lend())
    return PyObject_CallObject(MemoryPointer, (memory, offset))


@cython.final
cdef class Watcher:
    """An allocator that passes each request on unchanged, and puts the result on the books.

    `tracker` has the ledger's `accounts` by device number, and hears of failures and of a pool that grew.
    It may also serve a request in `inner`'s place, or refuse it.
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
        if process.pooling or process.sanitizer is not None or process.run_limit_for is not None:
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
        before = self._pool.total_bytes() - account.library_pending
        account.library_pending += size
        try:
            pointer = self._allocate(size)
        finally:
            account.library_pending -= size
        after = self._pool.total_bytes() - account.library_pending
        if after != before:
            self._tracker.fetched(account, pointer.ptr, pointer.mem.size, after)
        return pointer

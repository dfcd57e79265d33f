cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from ...._native.allocation cimport Allocation
from ...._native.block_pool cimport WholeMemory


cdef class ObservedMemory(WholeMemory):
    cdef void *record  # A `PooledBuffer`.
    cdef readonly object whole
    cdef object _context, _from_address, _base_address
    cdef object _address, _guarded  # Of the present owner's handle. Under the sanitizer that is a sub-buffer.
    cdef int open_lease(self, Allocation allocation, uint64_t flags, bint has_own_queue) except -1
    cdef int _leave_to_handles(self, Allocation allocation) except -1


cdef void count_devmem_calls(int change) noexcept

"""Python's side of the observer, which is the C++ in this folder. It imports neither PyOpenCL nor NumPy."""

import threading

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.unicode cimport PyUnicode_4BYTE_KIND, PyUnicode_FromKindAndData
from libc.stdint cimport int64_t
from libcpp.utility cimport pair

from ...._native.allocation cimport Keepalive, State, track_external
from ...._native.counters cimport DeviceTotals, ProcessTotals
from ...._native.stacks cimport SharedCount

include "declarations.pxi"
include "listening.pxi"


cdef bint _is_started = False, _is_attached = False
cdef object _on_new_library = None


def start():
    """Attach to the loaded libraries, and to later ones as they load. Says whether that works here."""
    global _is_started, _is_attached
    if not _is_started:
        _is_started = True
        listener.hear, listener.admit, attachment.on_new_library = _hear_now, _admit, _tell_of_new_library
        listener.read_notices = _read_notices
        _is_attached = attach()
    return _is_attached


def call_for_new_libraries(callback):
    """`callback()` will run when a library that uses OpenCL has loaded, before that library's first call."""
    global _on_new_library
    _on_new_library = callback


cdef void _tell_of_new_library() noexcept:
    if _on_new_library is not None:
        _on_new_library()


cdef inline bint _sees_pyopencl() noexcept:
    return _is_attached and attachment.pyopencl != NULL


def sees_pyopencl():
    return _sees_pyopencl()


def take_failures():
    """The files of libraries that could not be hooked, since the last call."""
    cdef vector[string] paths
    paths.swap(attachment.failures)
    return [path for path in paths]


def after_fork(bint has_driver, unsigned long main_thread):
    """With `has_driver`, the parent had loaded one, so the hooks pass every call straight on from now on."""
    global _is_collecting
    records.is_passive, listener.main_thread, _is_collecting = has_driver, main_thread, False


def stop_reading_frames():
    listener.is_exiting = True


cdef void count_devmem_calls(int change) noexcept:
    this_thread.devmem_calls += change


def as_devmem(function, /, *args, **kwargs):
    """Call a function whose OpenCL calls are devmem's own.

    What it creates is not tracked. What it enqueues comes after all work on its buffers, and before all later
    work.
    """
    count_devmem_calls(1)
    try:
        return function(*args, **kwargs)
    finally:
        count_devmem_calls(-1)


cdef inline PooledBuffer *_record(ObservedMemory memory) noexcept:
    return <PooledBuffer *>memory.record


cdef class ObservedMemory(WholeMemory):
    """One whole buffer of a pool. `whole` is the pool's own ``cl.Buffer``, which the program never gets.

    `from_address` is PyOpenCL's ``from_int_ptr``. `device` is 0 unless the context has several devices.
    """

    def __cinit__(self):
        self.record = new PooledBuffer()

    def __init__(self, whole, from_address, context, size_t device):
        self._context = context  # On Intel's runtime a context is unusable after its last release.
        self.whole, self._from_address, self._base_address = whole, from_address, whole.int_ptr
        _record(self).base = <cl_mem><size_t>self._base_address
        _record(self).context, _record(self).device = <cl_context><size_t>context.int_ptr, <cl_device>device

    def __dealloc__(self):
        cdef PooledBuffer *record = _record(self)
        record.forget()
        del record

    def release(self):
        """Give it to the driver, which keeps it for as long as queued work uses it."""
        _record(self).forget()
        self._guarded = None
        self.whole.release()
        self._context = None

    def unfinished_work(self, wrap):
        """`wrap(event, queue)` for each command on it that is not done. It gets their addresses."""
        cdef vector[shared_ptr[Command]] commands = _record(self).unfinished()
        return [wrap(<size_t>each.get().event, <size_t>each.get().queue.get().handle) for each in commands]

    def read_unordered(self, size_t queue, host, size_t offset):
        """Fill a host array, whatever work is queued on the buffer. Says whether it did."""
        cdef Py_buffer view
        cdef bint is_done
        cdef cl_mem base = _record(self).base
        if not _sees_pyopencl():
            return False
        PyObject_GetBuffer(host, &view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)
        with nogil:
            is_done = read_unordered(<cl_queue>queue, base, view.buf, offset, view.len)
        PyBuffer_Release(&view)
        return is_done

    cdef bint is_free_for(self, size_t queue, bint is_queue_named, bint may_wait) noexcept:
        return _sees_pyopencl() and _record(self).is_free_for(<cl_queue>queue, is_queue_named, may_wait)

    cdef int open_lease(self, Allocation allocation, uint64_t flags, bint has_own_queue) except -1:
        """Make the allocation this memory's owner. `_leave_to_handles` must follow."""
        cdef Keepalive keepalive = allocation.keepalive()
        cdef size_t handle = <size_t>_record(self).base
        guarded, address = None, self._base_address
        if allocation.front:
            access = flags & (CL_MEM_DEVICE_ACCESS | CL_MEM_HOST_ACCESS)
            guarded = as_devmem(self.whole.get_sub_region, allocation.front, allocation.nbytes, access)
            handle = address = guarded.int_ptr
        if allocation.leased is not None:  # Another thread was first.
            return 0
        if _sees_pyopencl():
            allocation.owns_lease = True
            Py_INCREF(keepalive)
            _record(self).open(
                <cl_mem>handle,
                allocation.front,
                allocation.nbytes,
                flags,
                <cl_queue>(allocation.free_list.queue_address if has_own_queue else 0),
                allocation.site.number,
                allocation.pool.spills,
                <void *>keepalive,
            )
        allocation.leased, self._address, self._guarded = self, address, guarded
        return 0

    cdef object handle(self, allocation):
        if (<Allocation>allocation).leased is None:
            self.open_lease(<Allocation>allocation, CL_MEM_READ_WRITE, True)
        try:
            return self._from_address(self._address)
        finally:
            self._leave_to_handles(<Allocation>allocation)

    cdef int _leave_to_handles(self, Allocation allocation) except -1:
        """Without an open buffer, and in a pool that spills, only handles hold the memory."""
        if allocation.pool.spills:
            self.keep_for_holders(allocation)
        if allocation.owns_lease and (allocation.state != State.OPEN or allocation.pool.spills):
            allocation.owns_lease = False
            self.disown()
        return 0

    cdef bint copy_now(self, allocation, void *host, size_t offset, size_t nbytes, bint is_upload) except -1:
        """After a driver's error it says no, so that the general path makes the call again and raises."""
        cdef bint is_done
        queues = (<Allocation>allocation).free_list  # It keeps the queue.
        cdef cl_queue queue = <cl_queue>(<Allocation>allocation).free_list.queue_address
        if not nbytes:
            return False
        if (<Allocation>allocation).leased is None:
            self.open_lease(<Allocation>allocation, CL_MEM_READ_WRITE, True)
        with nogil:
            is_done = copy_now(queue, (<PooledBuffer *>self.record).base, host, offset, nbytes, is_upload)
        self._leave_to_handles(<Allocation>allocation)
        return is_done

    cdef int disown(self) except -1:
        Py_XDECREF(<PyObject *>_record(self).disown())
        return 0

    cdef void end_lease(self, int closed_at) noexcept:
        _record(self).end(closed_at)

    cdef int keep_for_holders(self, allocation) except -1:
        cdef Keepalive keepalive = (<Allocation>allocation).keepalive()
        if _record(self).keep_for_holders(<void *>keepalive):
            Py_INCREF(keepalive)
        return 0

    cdef bint end_idle_lease(self) noexcept:
        return _record(self).end_if_idle()


def allocation_under(size_t address):
    """The allocation that a memory object or an SVM pointer is in, or None."""
    cdef PyObject *keepalive = <PyObject *>keepalive_of(<cl_mem>address)
    return None if keepalive == NULL else (<Keepalive>keepalive).allocation


def expect_a_new_object(size_t address):
    """The program says that there is a memory object at this address, so it is no longer a freed one's."""
    forget_freed(<cl_mem>address)


def backlog():
    """The plain memory that was released and is still kept, and the most that it has been.

    The result has both figures by the number of the allocating line. Under -1 are those of all lines.
    """
    cdef vector[pair[int, Backlog]] found = read_backlog()
    return {each.first: (each.second.nbytes, each.second.most) for each in found}


def backlog_bytes():
    return records.backlog.nbytes  # Without the lock, as the figure may change at any time anyway.


def forget_past_backlog():
    restart_backlog()


def numpy_bytes():
    """What NumPy's arrays hold, of those that were made since the first call."""
    host_arrays.is_counting = True
    return host_arrays.nbytes


def allow_sub_buffers(size_t view):
    """OpenCL makes no sub-buffer of a sub-buffer, but a view's handle must pass for a buffer."""
    allow_nesting(<cl_mem>view)


def queues_with_work(size_t context, queue_from_address):
    """The queues that may have work on devmem's memory."""
    cdef vector[shared_ptr[Queue]] queues = busy_queues(<cl_context>context)
    return [queue_from_address(<size_t>each.get().handle) for each in queues]


def own_references_to(size_t queue):
    return references_to(<cl_queue>queue)


def add_user_event(size_t event, size_t context):
    """Tell of an open one that is older than the observer."""
    note_open_user_event(<cl_event>event, <cl_context>context)


def has_open_user_event(size_t context):
    return may_be_waiting_for_the_program(<cl_context>context)


def was_made_by_devmem(size_t context):
    return is_devmems_context(<cl_context>context)


@cython.final
cdef class Loader:
    """Asks about devices through one library's own OpenCL loader. They are given by their addresses."""

    cdef const Api *api

    def device_info(self, size_t device, uint32_t name):
        """The bytes of the answer, which are none if the driver gives none."""
        cdef vector[char] answer = device_info(self.api[0], <cl_device>device, name)
        return answer.data()[: answer.size()]

    def devices(self):
        """Those of all platforms, in the loader's order."""
        return [<size_t>each for each in all_devices(self.api[0])]

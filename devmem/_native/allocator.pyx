"""A pool as the callable that PyOpenCL and CuPy take."""

cimport cython

from .allocation cimport Allocation, Keepalive, State, NativePool

from .._core.errors import ReleasedError

cdef object PLAIN_BYTES = 1 << 40  # Anything up to this needs no check.


@cython.final
cdef class Allocator:
    """Its results own their memory, and are ordered on `queue`, or on the default queue if that is None.

    `successor()` gives the pool that serves once this one has closed, or on another device. `error` is
    raised when memory runs out.
    """

    cdef NativePool _pool
    cdef object _queue, _successor, _error

    def __init__(self, NativePool pool not None, queue, successor, error):
        self._pool, self._queue, self._successor, self._error = pool, queue, successor, error

    def __call__(self, nbytes):
        if type(nbytes) is not int or not 0 <= nbytes <= PLAIN_BYTES:
            nbytes = self._pool.layout(nbytes, "u1")[2]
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

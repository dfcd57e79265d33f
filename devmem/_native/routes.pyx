"""Finds the pool that `devmem.alloc` takes from, without a search where the last answer still holds."""

cimport cython
from cpython.contextvars cimport get_value

cdef enum:
    MAX_QUEUES = 64

cdef bint _is_any_entered = False


def note_entry():
    """Call this before setting the `entered` variable. Until the first call, `Routes` skips reading it."""
    global _is_any_entered
    _is_any_entered = True


cdef inline bint _serves(NativePool pool, queue) except -1:
    # An id may have passed to a new queue, so the pool must also know the queue, which it keeps alive.
    return pool.is_current() and (queue is None or pool.knows(queue))


@cython.final
cdef class Routes:
    """`search(queue)` gives the pool the slow way.

    `entered` is a context variable with a tuple for each ``with`` block of a pool or context, innermost
    last. Each starts with the pool that serves there.
    """

    def __init__(self, entered, search):
        self._entered, self._search = entered, search
        self._by_queue = {}

    def clear(self):
        """Forget every answer, as a context has opened or closed."""
        self._default = self._last = None
        self._by_queue = {}

    cpdef NativePool pool_for(self, queue):
        cdef NativePool pool
        if _is_any_entered and (stack := <tuple>get_value(self._entered)):
            pool = (<tuple>stack[len(stack) - 1])[0]
            return pool if _serves(pool, queue) else self._search(queue)
        if queue is None:
            pool = self._default
        elif <size_t><void *>queue == self._last_queue_id and self._last is not None:
            pool = self._last
        else:
            pool = self._by_queue.get(<size_t><void *>queue)
            self._last, self._last_queue_id = pool, <size_t><void *>queue
        if pool is not None and _serves(pool, queue):
            return pool
        return self._search_and_remember(queue)

    cdef NativePool _search_and_remember(self, queue):
        cdef NativePool pool = self._search(queue)
        if queue is None:
            self._default = pool
        else:
            if len(self._by_queue) >= MAX_QUEUES:
                self._by_queue.clear()
            self._by_queue[<size_t><void *>queue] = pool
            self._last = None
        return pool

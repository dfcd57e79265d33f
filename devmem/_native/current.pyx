"""Finds the current pool, which `devmem.alloc` takes from, and the current scope, which owns the buffer."""

import sys
from contextvars import ContextVar

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident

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
    """Finds a pool without a search where the last answer still holds. `search(queue)` is the slow way.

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


innermost_entry = ContextVar("devmem_scope", default=None)

cdef object _innermost_entry = innermost_entry
cdef dict _modules = sys.modules
cdef object _running_loop = None
cdef bint _is_any_made = False


cdef object _current_task():
    """trio's or asyncio's. anyio runs on one of the two."""
    trio = _modules.get("trio.lowlevel")
    if trio is not None:
        try:
            return trio.current_task()
        except (RuntimeError, AttributeError):  # This is no task of trio's, or it is half imported.
            pass
    return _asyncio_task()


cdef object _asyncio_task():
    global _running_loop
    if _running_loop is None:
        # A program that has not imported asyncio has no task, and should not pay for the import.
        asyncio = _modules.get("asyncio")
        if asyncio is None or not hasattr(asyncio, "current_task"):
            return None
        _running_loop = asyncio._get_running_loop
    loop = _running_loop()
    return None if loop is None else _modules["asyncio"].current_task(loop)


@cython.final
cdef class ScopeEntry(AllocationList):
    """One entry into a scope. Other tasks and threads inherit context variables, but not scopes.

    The keys of `resources` are what `use` gave it. `by_value` has them by the id of what `use` returned.
    """

    def __init__(self):
        global _is_any_made
        _is_any_made = self.open = True
        self.resources, self.by_value = {}, {}
        self.parent = current_entry()
        self._thread = PyThread_get_thread_ident()
        self._task = _current_task()

    @classmethod
    def __class_getitem__(cls, item):
        return cls

    cpdef ScopeEntry nearest_open(self):
        cdef ScopeEntry entry = self
        while entry is not None and not entry.open:
            entry = entry.parent
        return entry


cpdef ScopeEntry current_entry():
    if not _is_any_made:  # Python does not cache the search for a context variable that was never set.
        return None
    cdef ScopeEntry entry = get_value(_innermost_entry)
    if entry is not None and not entry.open:
        entry = entry.nearest_open()
    if entry is None or entry._thread != <unsigned long>PyThread_get_thread_ident():
        return None
    # A scope that was entered outside any task owns nothing for the tasks of a loop that runs inside it.
    return entry if entry._task is _current_task() else None

"""Finds the scope, if any, that owns a new buffer."""

import sys
from contextvars import ContextVar

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident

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

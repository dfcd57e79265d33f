"""Entering and leaving ``with`` blocks in a way that Ctrl-C cannot cut in half, and interrupting.

Python raises KeyboardInterrupt between the steps of Python code, and as a Python function begins. It never
does so in compiled code, which is why these few steps are here.
"""

from types import MethodType

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF


cdef class PendingExit:
    """`on_exit` takes the arguments of ``__exit__``. It is None while there is nothing to exit."""

    cdef public object on_exit, value

    def enter(self, manager):
        on_exit = manager.__exit__
        self.value = type(manager).__enter__(manager)
        self.on_exit = on_exit

    def run(self, kind, error, traceback):
        """Exit, unless that was done, and say whether it swallowed the error."""
        on_exit, self.on_exit = self.on_exit, None
        return on_exit is not None and bool(on_exit(kind, error, traceback))


@cython.final
cdef class _Finishing:
    cdef object _method

    def __init__(self, method):
        self._method = method

    def __get__(self, instance, kind):
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments):
        try:
            return self._method(*arguments)
        except KeyboardInterrupt:
            self._method(*arguments)
            raise


def finishing(method):
    """Decorates a method that cleans up, and that is safe to repeat. After Ctrl-C it is called once more."""
    return _Finishing(method)


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)


cdef int _call_pending(void *function) except -1:
    try:
        (<object>function)()
    finally:
        Py_DECREF(<object>function)
    return 0


def call_in_main_thread(function):
    """Have the main thread call this between two of its instructions, as it would a signal handler."""
    if Py_AddPendingCall(_call_pending, <void *>function) == 0:
        Py_INCREF(function)  # The main thread cannot run meanwhile, as this one has the GIL.

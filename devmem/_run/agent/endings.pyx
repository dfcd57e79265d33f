"""Lets a process leave a last word when it crashes or a signal ends it. See endings.h."""

from libcpp cimport bool


cdef extern from "endings.h" namespace "endings":
    bool _is_terminating "endings::is_terminating"
    void _end_delay "endings::end_delay"()
    void _note_crashes "endings::note_crashes"(const char *path)
    void _keep_noting_crashes "endings::keep_noting_crashes"()
    void _delay_termination "endings::delay_termination"()


def note_crashes(bytes path not None):
    """At SIGSEGV, SIGBUS or SIGABRT, write the running calls to this file."""
    _note_crashes(path)


def keep_noting_crashes():
    """Call it once a driver has loaded, which may have installed handlers of its own."""
    _keep_noting_crashes()


def delay_termination():
    """If SIGTERM would end the process at once, make it wait for `end_delay()`, or ten seconds."""
    _delay_termination()


def is_terminating():
    return _is_terminating


def end_delay():
    """If SIGTERM has come, it ends the process now. A later one does so at once."""
    _end_delay()

"""Looking at another thread's calls must not change when its variables die."""

import threading
import weakref

import pytest

from devmem._native.sites import Origin, SiteFinder
from tests.support import FREE_THREADED


class Array:
    pass


@pytest.mark.skipif(FREE_THREADED, reason="there an object waits to be freed by the thread that made it")
def test_a_function_that_returns_during_the_look_frees_its_variables_at_once():
    started, may_return, arrays, was_freed = threading.Event(), threading.Event(), [], []

    def step():
        array = Array()
        arrays.append(weakref.ref(array))
        started.set()
        may_return.wait(60)

    def work():
        step()
        was_freed.append(arrays[0]() is None)

    def origin_of(file):
        """It is Python, so any other thread may run here."""
        may_return.set()
        worker.join(60)
        return Origin.USER

    worker = threading.Thread(target=work)
    worker.start()
    assert started.wait(60)
    calls = SiteFinder(origin_of).threads()[worker.ident]
    assert was_freed == [True]
    assert (__file__, work.__code__.co_firstlineno + 1, "work") in [call.key for call in calls]

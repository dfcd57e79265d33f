"""A used object outlives its scope only if the result holds the value that `use` returned."""

import enum
import sys
import threading
from contextlib import contextmanager
from fractions import Fraction

import anyio
import numpy as np
import pytest
import trio

import devmem
from tests.support import WINDOWS


@contextmanager
def giving(log, value):
    try:
        yield value
    finally:
        log.append("exit")


@pytest.mark.parametrize("in_outer_scope", [False, True])
@pytest.mark.parametrize("make", [threading.Lock, threading.Semaphore, lambda: threading.BoundedSemaphore(1)])
def test_a_lock_is_released_though_the_result_holds_it(make, in_outer_scope):
    class Solver:
        @devmem.scoped
        def __init__(self):
            self.lock = make()
            devmem.use(self.lock)

        @devmem.scoped
        def step(self):
            devmem.use(self.lock)
            return self

    def check():
        solver = Solver()
        for _ in range(2):
            assert solver.lock.acquire(blocking=False)
            solver.lock.release()
            solver.step()

    (devmem.scoped(check) if in_outer_scope else check)()


@pytest.mark.parametrize(
    "value",
    [None, True, 7, 2.5, 1j, Fraction(1, 3), np.int32(4), "ready", b"ready", (), enum.Enum("Mode", "A").A],
    ids=repr,
)
def test_a_manager_whose_value_has_no_identity_exits_with_its_scope(value):
    log = []

    @devmem.scoped
    def step():
        manager = giving(log, value)
        return {"manager": manager, "value": devmem.use(manager)}

    with devmem.scope():
        assert step()["value"] is value and log == ["exit"]


def test_holding_the_manager_alone_does_not_keep_it_entered():
    class Manager:
        def __enter__(self):
            return []

        def __exit__(self, *exception):
            log.append("exit")

    log = []
    with devmem.scope():
        with devmem.scope() as inner:
            manager = Manager()
            devmem.use(manager)
            inner.keep(manager)
            inner.keep(devmem.use(giving(log, [])))
        assert log == ["exit"]
    assert log == ["exit"] * 2


def test_the_work_of_keep_does_not_grow_with_what_the_scope_holds(backend):
    @contextmanager
    def workspace():
        with devmem.alloc(8) as buf:
            yield [buf.nbytes]

    def lines_run_for_each(count):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace

        with devmem.scope():
            with devmem.scope() as inner:
                pairs = [(devmem.alloc(8), devmem.use(workspace())) for _ in range(count)]
                previous = sys.gettrace()
                sys.settrace(trace)
                inner.keep(pairs[: count // 2])
                for pair in pairs[count // 2 :]:
                    inner.keep(pair)
                sys.settrace(previous)
            assert devmem.snapshot().live_count == 2 * count
        return lines / count

    assert lines_run_for_each(400) < 1.2 * lines_run_for_each(20)


@pytest.mark.parametrize("library", ["trio", "anyio on trio", "anyio on asyncio"])
def test_a_scope_captures_only_its_own_task(backend, library, monkeypatch):
    if WINDOWS:  # Wine 8 cannot say what a socket is layered on. Here that is nothing.
        base = trio._core._io_windows._get_underlying_socket
        monkeypatch.setattr("trio._core._io_windows._get_underlying_socket", lambda sock, **_: base(sock))
    made = {}

    async def child():
        made["child"] = devmem.alloc(8)
        with pytest.raises(RuntimeError, match="needs a scope"):
            devmem.use(threading.Lock())

    async def main():
        with devmem.scope():
            async with trio.open_nursery() if library == "trio" else anyio.create_task_group() as group:
                group.start_soon(child)
            made["parent"] = devmem.alloc(8)

    with devmem.scope():
        trio.run(main) if library == "trio" else anyio.run(main, backend=library.split()[-1])
    assert made["parent"].closed and not made["child"].closed
    made["child"].close()

"""A call gets its arguments as they were when it was submitted, and waiting calls hold bounded memory."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devmem
from devmem._workloads.workers import waiting_calls
from tests.support import MiB

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def gate(tmp_path):
    """`wait` is a task that runs until `open` is called."""

    class Gate:
        open = (tmp_path / "open").touch

        @staticmethod
        def wait():
            while not (tmp_path / "open").exists():
                time.sleep(0.01)

    return Gate


@pytest.fixture
def workers(gate):
    with devmem.Workers() as made:
        made.submit(gate.wait)
        tracemalloc.start()
        try:
            yield made
        finally:
            tracemalloc.stop()
            gate.open()


def test_arrays_lists_and_closures_arrive_as_they_were(workers, gate):
    array, names, futures = np.zeros((400, 400), order="F"), [], []
    for position in range(4):
        array[:], _ = position, names.append(position)
        futures.append(workers.submit(lambda a, *, b: (a.max(), b, position), array, b=names))  # noqa: B023
    gate.open()
    assert [each.result() for each in futures] == [(n, list(range(n + 1)), n) for n in range(4)]


def test_calls_that_share_most_of_an_array_hold_one_copy_of_it(workers, gate):
    array, futures = np.arange(2 * MiB, dtype=np.float64), []
    for position in range(20):
        array[0] = position
        futures.append(workers.submit(lambda a: (a[0], a[-1]), array))
    assert tracemalloc.get_traced_memory()[1] < 2 * array.nbytes + 24 * MiB
    gate.open()
    assert [each.result() for each in futures] == [(n, 2 * MiB - 1) for n in range(20)]


def test_submit_waits_while_the_waiting_calls_hold_too_much(workers, gate, monkeypatch):
    monkeypatch.setattr(waiting_calls, "_MAX_BYTES", 3 * MiB)
    futures = []

    def submit_all():
        futures.extend(workers.submit(np.max, np.full(MiB, n, np.uint8)) for n in range(12))

    thread = threading.Thread(target=submit_all)
    thread.start()
    thread.join(0.5)
    submitted = len(futures)
    gate.open()
    thread.join()
    assert submitted <= 4 and [each.result() for each in futures] == list(range(12))


def test_a_cancelled_call_gives_up_its_copy(workers):
    future = workers.submit(len, np.arange(MiB))
    assert tracemalloc.get_traced_memory()[0] > 8 * MiB
    assert future.cancel() and tracemalloc.get_traced_memory()[0] < 2 * MiB


def test_a_callback_may_submit_however_much_waits(workers, gate, monkeypatch):
    monkeypatch.setattr(waiting_calls, "_MAX_BYTES", MiB)
    later = []
    workers.submit(int).add_done_callback(lambda _: later.append(workers.submit(abs, -1)))
    large = workers.submit(len, np.arange(MiB))
    gate.open()
    assert large.result() == MiB and later[0].result() == 1


@pytest.mark.only("cuda")
def test_a_tasks_threads_and_workers_land_on_its_card(backend):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs a second GPU")

    def task():
        def card():
            return devmem.context().device.id

        with ThreadPoolExecutor(1) as threads:
            return threads.submit(card).result(), devmem.isolated(card)

    with devmem.Workers(devices=["cuda:1"]) as workers:
        assert [workers.submit(task).result() for _ in range(2)] == [("cuda:1", "cuda:1")] * 2

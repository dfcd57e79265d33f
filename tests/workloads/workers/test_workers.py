"""`Workers` and `isolated`: results, errors, and when a process is replaced."""

import concurrent.futures
import ctypes
import faulthandler
import mmap
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import devmem
from tests.marks import needs
from tests.support import MiB, python, run

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def workers():
    with devmem.Workers(2) as made:
        yield made


def leaking(nbytes):
    """A task that leaks below Python. As a closure, it spares the worker importing this module."""

    def task(index):
        libc = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
        libc.malloc.restype = ctypes.c_void_p
        ctypes.memset(libc.malloc(nbytes), 1, nbytes)
        return index, os.getpid(), psutil.Process().memory_info().rss

    return task


def lifetimes(pids):
    pids = list(pids)
    return [pids.count(pid) for pid in dict.fromkeys(pids)]


def test_a_leaking_task_runs_in_bounded_memory_and_in_order(soak):
    count = 225 if soak else 21
    with devmem.Workers(max_growth="1GiB") as pool:
        indices, pids, sizes = zip(*pool.map(leaking(115 * MiB), range(count)), strict=True)
    assert indices == tuple(range(count))
    assert max(sizes) < sizes[0] + (1024 + 115) * MiB
    assert set(lifetimes(pids)[:-1]) == {10}  # The first call, and the nine that add 1 GiB.


@needs("figure for a process's shared memory")
def test_a_leak_of_mapped_memory_counts():
    def task(_):
        vars(sys).setdefault("kept", []).append(block := mmap.mmap(-1, 20 * MiB))
        block.write(b"1" * len(block))
        return os.getpid()

    with devmem.Workers(max_growth="30M") as pool:
        assert lifetimes(pool.map(task, range(4))) == [3, 1]


def test_growth_on_the_device_counts(backend):
    def task(_):
        vars(sys).setdefault("kept", []).append(devmem.alloc(64 * MiB))  # Untouched, so not resident.
        return os.getpid()

    with devmem.Workers(max_growth="100MiB") as pool:
        assert lifetimes(pool.map(task, range(4))) == [3, 1]


@pytest.mark.only("cuda")
def test_growth_in_cupys_own_pool_counts(backend):
    def task(_):
        import cupy

        vars(sys).setdefault("kept", []).append(cupy.empty(64 * MiB, np.uint8))
        return os.getpid()

    with devmem.Workers(max_growth="100MiB") as pool:
        assert lifetimes(pool.map(task, range(4))) == [3, 1]


@pytest.mark.xdist_group("shm")
def test_caches_garbage_results_and_shares_are_not_growth(backend):
    def task(shared, size):
        vars(sys)["kept"] = shared
        devmem.zeros(size, np.uint8).close()
        cycle = [np.ones(size, np.uint8)]
        cycle.append(cycle)
        return os.getpid(), shared[:size].copy()

    with devmem.share(np.ones(64 * MiB, np.uint8)) as shared, devmem.Workers(max_growth="40MiB") as pool:
        pids = [pool.submit(task, shared, size).result()[0] for size in (1, 64 * MiB, 64 * MiB, 1)]
    assert lifetimes(pids) == [4]


def test_without_a_limit_a_worker_is_never_replaced():
    with devmem.Workers() as pool:
        first = pool.submit(os.getpid).result()
        pool.submit(leaking(400 * MiB), 0)
        assert pool.submit(os.getpid).result() == first


def test_max_tasks_counts_failed_calls_too():
    with devmem.Workers(max_tasks=2) as pool:
        futures = [pool.submit(task) for task in (os.getpid, lambda: 1 / 0, os.getpid, os.getpid, os.getpid)]
    del futures[1]
    assert lifetimes(future.result() for future in futures) == [1, 2, 1]


@pytest.mark.parametrize(
    ("die", "words"),
    [
        # On Windows, ctypes would catch it.
        (lambda: faulthandler._read_null() if os.name == "nt" else ctypes.string_at(0), "SIGSEGV"),
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL", marks=needs("signals")),
        (lambda: os._exit(7), "code 7"),
    ],
)
def test_a_death_fails_only_its_own_future(workers, die, words):
    def slow(value):
        time.sleep(0.1)
        return value

    futures = [workers.submit(slow, 0), workers.submit(die), *[workers.submit(slow, n) for n in (1, 2, 3)]]
    with pytest.raises(devmem.WorkerError, match=words):
        futures.pop(1).result()
    assert [future.result() for future in futures] == [0, 1, 2, 3]


@needs("message that is written in parts")
def test_a_death_in_the_middle_of_a_result_does_not_hang():
    run(
        """
        import os, threading, time, psutil, pytest, devmem
        def task():
            def kill_while_writing(before=psutil.Process().io_counters().write_count):
                while psutil.Process().io_counters().write_count == before:  # The message's header.
                    time.sleep(0.0005)
                os._exit(9)
            threading.Thread(target=kill_while_writing).start()
            return bytes(200 << 20)
        with pytest.raises(devmem.WorkerError, match="code 9"):
            devmem.isolated(task)
        """,
        timeout=60,
    )


def assert_its_death_is_noticed(task, tmp_path):
    """`task` exits with code 5, and leaves a child that lives until the file "done" exists."""
    with devmem.Workers() as pool:
        try:
            assert "code 5" in str(pool.submit(task).exception(timeout=8))
        finally:
            (tmp_path / "done").touch()


def test_a_death_is_noticed_while_the_workers_child_holds_its_pipes(tmp_path):
    def task():
        wait = "import os, time\nwhile not os.path.exists('done'): time.sleep(0.1)"
        sys.child = subprocess.Popen([sys.executable, "-c", wait], cwd=tmp_path, close_fds=False)
        os._exit(5)

    assert_its_death_is_noticed(task, tmp_path)


@needs("fork")
def test_a_death_is_noticed_while_a_fork_of_the_worker_lives(tmp_path):
    def task():
        if not os.fork():
            while not (tmp_path / "done").exists():
                time.sleep(0.05)
        os._exit(5)

    assert_its_death_is_noticed(task, tmp_path)


def test_a_death_while_idle_fails_nothing():
    with devmem.Workers() as pool:
        first = psutil.Process(pool.submit(os.getpid).result())
        first.kill()
        while first.is_running():
            time.sleep(0.01)
        assert pool.submit(os.getpid).result() != first.pid


def test_an_exception_arrives_with_its_traceback(workers):
    def simulate():
        raise KeyError("no such shot")

    error = workers.submit(simulate).exception()
    assert isinstance(error, KeyError) and error.args == ("no such shot",)
    assert "in simulate" in str(error.__cause__) and "test_workers.py" in str(error.__cause__)
    assert workers.submit(sys.exit, 3).exception().code == 3


def test_what_cannot_be_pickled_fails_one_call_and_keeps_the_worker(workers):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Awkward("this", "that")

    pid = workers.submit(os.getpid).result()
    assert isinstance(workers.submit(id, threading.Lock()).exception(), TypeError)
    assert isinstance(workers.submit(lambda: threading.Lock()).exception(), TypeError)
    assert "Awkward: this and that" in str(workers.submit(fail).exception())
    assert workers.submit(os.getpid).result() == pid


def test_it_is_an_executor_whose_waiting_calls_can_be_cancelled():
    pool = devmem.Workers()
    assert isinstance(pool, concurrent.futures.Executor)
    pid = pool.submit(os.getpid).result()
    futures = [pool.submit(time.sleep, 0.3) for _ in range(4)]
    pool.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures[1:]) and not psutil.pid_exists(pid)
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(int)


@pytest.mark.parametrize("shut_down", [True, False])
def test_processes_end_after_their_calls_when_nobody_waits(shut_down):
    pool = devmem.Workers()
    future = pool.submit(os.getpid)
    if shut_down:
        pool.shutdown(wait=False)
    else:
        del pool
    pid, deadline = future.result(), time.monotonic() + 20
    while psutil.pid_exists(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_closed_pool_leaves_no_thread_or_descriptor():
    run("""
        import threading, psutil, devmem
        from tests.support import eventually
        devmem.isolated(int)  # This starts multiprocessing's resource tracker, which stays.
        assert eventually(lambda: threading.active_count() == 1)
        count = getattr(psutil.Process(), "num_fds", None) or psutil.Process().num_handles
        before = count()
        with devmem.Workers() as pool:
            pool.submit(int)
        assert eventually(lambda: (threading.active_count(), count()) == (1, before))
    """)


def test_devices_are_dealt_to_the_workers(backend, tmp_path):
    found = [device for device in devmem.devices() if device.id.startswith(backend)][:2]
    if len(found) < 2:
        pytest.skip("needs two devices")

    def task(index):
        (tmp_path / str(index)).touch()
        while len(os.listdir(tmp_path)) < 2:  # Until the other worker has a call too.
            time.sleep(0.01)
        devmem.release_all()
        with devmem.to_device([index]) as buffer:
            return buffer.context.device.id, int(buffer.get()[0])

    with devmem.Workers(2, devices=[found[0], found[1].id.upper()]) as pool:
        ids, values = zip(*pool.map(task, range(2)), strict=True)
    assert sorted(ids) == [device.id for device in found] and values == (0, 1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_tasks": 1.5}, TypeError),
        ({"max_growth": "lots"}, devmem.InvalidSizeError),
        ({"devices": []}, ValueError),
        ({"devices": [0]}, TypeError),
        ({"devices": "gpu"}, devmem.NoDeviceError),
        ({"devices": ["opencl:99"]}, devmem.NoDeviceError),
    ],
)
def test_bad_settings_are_refused_at_once(options, error):
    with pytest.raises(error):
        devmem.Workers(**options)


def test_isolated_runs_in_a_process_that_is_gone_afterwards(backend):
    def task(host, *, fn):
        with devmem.to_device(host) as buffer:
            return os.getpid(), fn(buffer.get())

    with devmem.alloc(16):  # A forked child could not use a device now.
        pid, total = devmem.isolated(task, np.arange(5), fn=sum)
    assert total == 10 and not psutil.pid_exists(pid)


def test_functions_and_classes_from_a_notebook_work():
    cell = "from dataclasses import dataclass\nimport devmem\n@dataclass\nclass P: x: int\nk = 4\n"
    cell += "def f(p): return P(p.x * k)\nprint('same', devmem.isolated(f, P(2)) == P(8))"
    assert (
        "same True" in python("-m", "IPython", "--quick", "--HistoryManager.enabled=False", "-c", cell).stdout
    )


def test_nothing_forks_and_a_script_is_not_run_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, devmem\n"
        "if hasattr(os, 'fork'):\n"
        "    multiprocessing.set_start_method('fork')\n"
        "    os.register_at_fork(before=lambda: print('forked'))\n"
        "print('once', flush=True)\n"
        "devmem.isolated(print, 'from the worker')\n"
    )
    result = python(tmp_path / "script.py")
    assert (result.stdout, result.stderr) == ("once\nfrom the worker\n", "")


def test_importing_devmem_loads_no_heavy_library():
    run("import sys, devmem; assert not {'cloudpickle', 'dask', 'cupy', 'pyopencl'} & set(sys.modules)")

"""What a loop over `batches` owns, and when it lets go."""

import gc
import io
import threading

import numpy as np
import psutil
import pytest

import devmem
from tests import standin
from tests.support import WINDOWS, MiB, held, here, run

DATA = np.arange(10 * 70_000, dtype=np.int32).reshape(10, -1)


class Recorded:
    """A source that notes its reads, and can fail from a row on."""

    shape, dtype = DATA.shape, DATA.dtype

    def __init__(self, fails_at=None, error=OSError):
        self.starts, self.fails_at, self.error = [], fails_at, error
        self.read = threading.Semaphore(0)

    def __getitem__(self, rows):
        self.starts.append(rows.start)
        self.read.release()
        if rows.start == self.fails_at:
            raise self.error("the disk is gone")
        return DATA[rows]


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    return tmp_path / "data.npy"


def open_files():
    if WINDOWS:  # There psutil kills a thread of its own that is slow to answer, which can deadlock Wine.
        return [str(each.name) for each in gc.get_objects() if type(each) is io.FileIO and not each.closed]
    return [file.path for file in psutil.Process().open_files()]


def leftovers(backend):
    files = [path for path in open_files() if path.endswith(".npy")]
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("devmem-batches")]
    pinned = standin.counters().pinned_bytes if backend == "cuda" and standin.loaded() else 0
    return files, threads, held(), pinned


def test_each_batch_closes_when_the_next_is_asked_for(backend):
    seen = []
    for batch in devmem.batches(DATA, 4):
        assert all(earlier.closed for earlier in seen)
        assert held() == (batch.nbytes, 0)
        seen.append(batch)
    assert [batch.shape[0] for batch in seen] == [4, 4, 2]
    assert seen[-1].closed


def test_a_detached_batch_outlives_the_loop_and_the_scope(backend):
    with devmem.scope():
        kept = [batch.detach() for batch in devmem.batches(DATA, 4)]
    np.testing.assert_array_equal(np.concatenate([batch.get() for batch in kept]), DATA)
    devmem.close(kept)


def test_the_consumer_may_close_a_batch_itself(backend):
    firsts = []
    for batch in devmem.batches(DATA, 4):
        with batch:
            firsts.append(batch.get()[0, 0])
    assert firsts == list(DATA[::4, 0])


def test_reports_name_the_loop(backend):
    for _ in devmem.batches(DATA, 4):
        (site,) = devmem.snapshot().sites
        assert f"{site.file}:{site.line}".endswith(here(-2))


def test_one_batch_is_read_ahead_while_the_consumer_works(backend):
    source = Recorded()
    with devmem.batches(source, 2) as stream:
        assert source.starts == []
        batch = next(stream)
        assert source.read.acquire(timeout=10) and source.read.acquire(timeout=10)
        assert not source.read.acquire(timeout=0.1)
        assert source.starts == [0, 2]
        np.testing.assert_array_equal(batch.get(), DATA[:2])


def test_the_consumer_gets_its_batch_while_the_next_read_is_stuck(backend):
    go = threading.Event()

    class Stuck(Recorded):
        def __getitem__(self, rows):
            assert not rows.start or go.wait(20)
            return DATA[rows]

    rows = 0
    for batch in devmem.batches(Stuck(), 4):
        go.set()
        rows += batch.shape[0]
    assert rows == 10


@pytest.mark.only("cuda")
def test_cuda_stages_through_page_locked_memory(backend, path):
    if not standin.loaded():
        pytest.skip("only the stand-in counts page-locked memory")
    before = standin.counters().pinned_bytes
    for _ in devmem.batches(path, 4):
        assert standin.counters().pinned_bytes - before == 2 * DATA[:4].nbytes
    assert standin.counters().pinned_bytes == before


def test_every_loop_starts_from_the_first_row(backend, path):
    stream = devmem.batches(path, 4)
    assert len(stream) == 3
    for _ in stream:
        break
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate([batch.get() for batch in stream]), DATA)


def test_a_loop_goes_on_where_next_stopped(backend):
    stream = devmem.batches(DATA, 4)
    parts = [next(stream).get()] + [batch.get() for batch in stream]
    np.testing.assert_array_equal(np.concatenate(parts), DATA)


def test_close_ends_a_running_loop_and_refuses_a_new_one(backend, path):
    before, count = leftovers(backend), 0
    stream = devmem.batches(path, 2)
    for _ in stream:
        count += 1
        stream.close()
        assert leftovers(backend) == before
    assert count == 1
    with pytest.raises(devmem.ReleasedError):
        iter(stream)


def test_break_leaves_nothing_even_while_the_batches_are_held(backend, path):
    before = leftovers(backend)
    stream = devmem.batches(path, 2)
    for _ in stream:
        assert leftovers(backend) != before
        break
    assert leftovers(backend) == before


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_the_loop_leaves_nothing(backend, path, error):
    before = leftovers(backend)
    with pytest.raises(error) as caught:
        for _ in devmem.batches((path, DATA), 2):
            raise error
    assert caught.traceback and leftovers(backend) == before


@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_failed_read_arrives_after_the_good_batches_and_leaves_nothing(backend, path, error, raised):
    before, good = leftovers(backend), []
    with pytest.raises(raised):
        for _, batch in devmem.batches((path, Recorded(4, error)), 2):
            good.append(batch.get())
    np.testing.assert_array_equal(np.concatenate(good), DATA[:4])
    assert leftovers(backend)[:3] == before[:3]


def test_a_batch_too_large_for_the_pool_is_refused_before_it_is_read(backend):
    source = Recorded()
    with devmem.Pool(limit=1 * MiB), pytest.raises(devmem.OutOfMemoryError):
        next(devmem.batches(source, 10))
    assert source.starts == []


def test_batches_go_on_the_given_queue(rig):
    queue = rig.queue()
    for index, batch in enumerate(devmem.batches(DATA, 5, queue=queue)):
        assert batch.queue is queue
        assert rig.read(queue, batch.data, batch.nbytes).tobytes() == DATA[5 * index :][:5].tobytes()


def test_work_queued_on_a_batch_cannot_touch_the_next(rig):
    other = rig.queue()
    with devmem.batches(DATA, 5) as stream:
        batch = next(stream)
        batch.used_on(other)
        timer = threading.Timer(0.1, rig.write_late(other, batch.data, 0xFF, batch.nbytes))
        timer.start()
        batch = next(stream)
        timer.join()
        rig.finish(other)
        np.testing.assert_array_equal(batch.get(), DATA[5:])


@pytest.mark.parametrize(
    ("source", "rows", "error", "words"),
    [
        (DATA, 0, ValueError, "at least 1"),
        (DATA, 2.5, TypeError, "integer"),
        (DATA, True, TypeError, "integer"),
        ((), 1, ValueError, "empty"),
        ([DATA, DATA], 1, TypeError, "tuple"),
        (np.array(3), 1, ValueError, "no rows"),
        (np.array([None]), 1, TypeError, "Python objects"),
        (None, 1, TypeError, "NoneType"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(source, rows, error, words):
    with pytest.raises(error, match=words):
        devmem.batches(source, rows)


def test_a_thread_may_stream_after_the_main_one_has_ended(backend, path):
    result = run(f"""
        import threading, devmem
        def stream():
            threading.main_thread().join()
            print(sum(batch.shape[0] for batch in devmem.batches({str(path)!r}, 3)))
        devmem.context()
        threading.Thread(target=stream).start()
    """)
    assert (result.stdout, result.stderr) == ("10\n", "")


def test_a_closed_batch_says_why_it_closed(backend):
    with devmem.batches(DATA, 4) as stream:
        with pytest.raises(devmem.ReleasedError, match=r"its iterator was dropped.* Use next\(stream\)"):
            next(iter(stream)).get()
        first, second = next(stream), next(stream)
        assert (second.get() == DATA[4:8]).all()
        with pytest.raises(devmem.ReleasedError, match=r"closes when the next is asked for.* detach\(\)"):
            first.get()

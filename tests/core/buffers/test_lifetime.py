"""Closing is safe, the books balance, and nothing is lost."""

import gc
import logging
import threading
import warnings

import numpy as np
import pytest

import devmem
from tests.support import MiB, eventually, held, here, run

pytestmark = pytest.mark.usefixtures("backend")


def test_a_handle_keeps_its_bytes_after_close_and_is_reported_as_retained(rig):
    with devmem.zeros(MiB, np.uint8) as buf:
        made = here(-1)
        buf.fill(7)
        handle, queue = buf.data, buf.queue
    assert held() == (0, MiB)
    assert made in str(devmem.snapshot().sites[0])
    with devmem.alloc(MiB) as newcomer:
        newcomer.fill(1)
        assert (rig.read(queue, handle, MiB) == 7).all()
        rig.write(queue, handle, 9, MiB)
        assert (newcomer.get() == 1).all()
    del handle
    assert held() == (0, 0)


def test_views_raise_or_keep_their_bytes_after_close(rig):
    host = np.arange(12, dtype=np.float32)
    with devmem.to_device(host) as buf:
        array = buf.array
        views = [array, array[2:], array.reshape(3, 4), array.view(np.int32)]
    del array
    expected = [host, host[2:], host.reshape(3, 4), host.view(np.int32)]
    with devmem.zeros(12, np.float32):
        assert held() == (48, 48 if rig.arrays_retain else 0)
        for index, values in enumerate(expected):
            if rig.arrays_retain:
                assert (views[index].get() == values).all()
            else:
                with pytest.raises(devmem.ReleasedError):
                    views[index].get()
    views.clear()
    assert held() == (0, 0)


@pytest.mark.exact_figures
def test_a_long_loop_does_not_grow_the_drivers_figure(rig):
    def step():
        with devmem.zeros(16 * MiB, np.uint8) as buf:
            buf.get(stop=1)

    step()
    before, books = rig.driver_bytes(), devmem.snapshot()
    for _ in range(100):
        step()
    assert rig.driver_bytes() - before < 16 * MiB
    assert (devmem.snapshot() - books).driver_allocs == 0


@pytest.mark.exact_figures
def test_the_books_agree_with_the_driver(rig):
    devmem.zeros(1, np.uint8).close()
    devmem.trim()
    before = rig.driver_bytes()
    with devmem.scope():
        buffers = [devmem.zeros(32 * MiB, np.uint8) for _ in range(3)]
        devmem.context().synchronize()
        handle = buffers[0].data
        devmem.close(buffers[:2])
        now = devmem.snapshot()
        assert (now.live_bytes, now.retained_bytes, now.cached_bytes) == (32 * MiB,) * 3
        assert now.reserved_bytes == 96 * MiB == pytest.approx(rig.driver_bytes() - before, abs=8 * MiB)
    del handle
    assert devmem.trim() == 96 * MiB
    assert eventually(lambda: rig.driver_bytes() - before < 8 * MiB)


def test_a_dropped_buffer_is_reclaimed_counted_and_named(rig):
    before = devmem.snapshot()
    with pytest.warns(ResourceWarning, match=here(1)) as caught:
        devmem.alloc(MiB, label="lost")
    assert caught[0].filename == __file__ and "'lost'" in str(caught[0].message)
    change = devmem.snapshot() - before
    assert (change.leaked_count, change.live_bytes) == (1, 0)


@pytest.mark.exact_figures
def test_dropped_buffers_do_not_grow_the_drivers_figure(rig):
    devmem.zeros(16 * MiB, np.uint8).close()
    devmem.context().synchronize()
    before = rig.driver_bytes()
    with warnings.catch_warnings(action="ignore"):
        for _ in range(50):
            devmem.zeros(16 * MiB, np.uint8).get(stop=1)
    assert rig.driver_bytes() - before < 16 * MiB


def test_a_buffer_in_a_cycle_is_reclaimed_by_the_collector():
    cycle = [devmem.alloc(100)]
    cycle.append(cycle)
    del cycle
    with pytest.warns(ResourceWarning):
        gc.collect()
    assert held() == (0, 0)


def test_a_finalizer_in_another_thread_returns_the_memory():
    box = [devmem.alloc(100)]
    thread = threading.Thread(target=box.clear)
    with pytest.warns(ResourceWarning):
        thread.start()
        thread.join()
    assert held() == (0, 0)


def test_a_warning_made_an_error_is_logged_and_the_memory_still_returns(caplog):
    with warnings.catch_warnings(action="error"):
        devmem.alloc(100)
    assert "never closed" in caplog.text and held() == (0, 0)


def test_an_array_takes_over_from_a_dropped_buffer():
    before = devmem.snapshot()
    with devmem.scope():
        array = devmem.to_device([1, 2, 3]).array
    view = array[1:]
    del array
    with devmem.zeros(3, int):
        assert view.get().tolist() == [2, 3]
    assert held() == (24, 0)
    del view
    assert held() == (0, 0) and (devmem.snapshot() - before).leaked_count == 0


def test_an_array_revived_by_a_destructor_keeps_its_memory():
    revived = []

    class Phoenix:
        def __del__(self):
            revived.append(self.array)

    bird = Phoenix()
    bird.array, bird.cycle = devmem.to_device([4, 5]).array, bird
    del bird
    gc.collect()
    with devmem.zeros(2, int):
        assert revived[0].get().tolist() == [4, 5]


def test_debug_logs_reclaimed_and_open_buffers_by_line(caplog):
    def forget():
        devmem.alloc(1024)

    with caplog.at_level(logging.WARNING, "devmem"), devmem.debug(), warnings.catch_warnings(action="ignore"):
        for _ in range(5):
            forget()
        still_open, line = [devmem.alloc(2048) for _ in range(3)], here()
        devmem.release_all()
    first, total, at_release = caplog.messages[:3]
    assert "in forget" in first and "in test_debug_logs" in first
    assert "5.0 KiB in 5 buffers" in total
    assert "6.0 KiB in 3 buffers" in at_release and line in at_release
    assert all(buf.closed for buf in still_open)


def test_without_debug_nothing_is_logged(caplog):
    kept = devmem.alloc(1)
    devmem.release_all()
    assert kept.closed and not caplog.messages


def test_debug_from_the_environment_logs_at_exit():
    result = run("import devmem\nkept = devmem.alloc(4096)", env={"DEVMEM_DEBUG": " True "})
    assert "4.0 KiB in 1 buffer allocated at <string>:2 in <module> still open at exit" in result.stderr

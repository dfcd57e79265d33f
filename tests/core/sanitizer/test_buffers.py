"""The sanitizer on devmem's own buffers. The bad writes are fills, so that they also run on the stand-in."""

import gc
import re

import numpy as np
import pytest

import devmem
from tests import standin
from tests.support import KiB, MiB, here, python, run

pytestmark = pytest.mark.usefixtures("backend", "sanitized")


@pytest.fixture
def sanitized(backend):
    with devmem.sanitize():
        yield


def test_new_memory_reads_as_nan_or_minus_one():
    for _ in range(3):
        with devmem.alloc(5, np.float32) as floats, devmem.alloc(MiB + 1, np.int8) as integers:
            assert np.isnan(floats.get()).all() and (integers.get() == -1).all()
            integers.fill(0)
        devmem.trim()
    with devmem.zeros(3, np.int16) as zeros:
        assert zeros.get().tolist() == [0, 0, 0]


def test_the_error_names_the_buffer_the_indices_and_the_launch(stray):
    with devmem.alloc(1000, np.float32) as buf:
        made = here(-1)
        stray(buf.data, 4000, 96)
        with pytest.raises(devmem.CorruptionError) as caught:
            buf.get()
        taken = here(-3)
        assert buf.get().size == 1000  # It is told once.
    assert re.fullmatch(
        rf"96 bytes were written past the end of the float32 \(1000,\) buffer from \S*{made}, "
        rf"at indices 1000 to 1023\.\nIts data was last taken at \S*{taken}\. "
        r"Check the launch size, and the kernel's bounds test\.",
        str(caught.value),
    )
    assert isinstance(caught.value, devmem.DevmemError) and isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize("nbytes", [1, 3, 127, 128, 512, 1001, 4096, MiB + 5])
@pytest.mark.parametrize("value", [0, 0xFF])
def test_one_byte_on_either_side_is_found_and_the_edges_are_not(stray, nbytes, value):
    with devmem.alloc(nbytes) as buf:
        stray(buf.data, 0, nbytes, value)
    for offset, text in [(nbytes, f"past the end .* index {nbytes}"), (-1, "before the start .* index -1")]:
        buf = devmem.alloc(nbytes)
        with pytest.raises(devmem.CorruptionError, match=rf"^1 byte was written {text}\."), buf:
            stray(buf.data, offset, 1, value)
        assert buf.closed


def test_a_write_that_fills_the_guard_says_that_it_may_go_on(stray):
    buf = devmem.alloc((32, 32), np.float32, label="grid")
    stray(buf.data, 4096, 4096)
    with pytest.raises(
        devmem.CorruptionError, match=r"^At least 4,096 .* 'grid' .* flat indices 1024 to 2047"
    ):
        buf.close()


@pytest.mark.parametrize("ask", [lambda view: view.get(), lambda view: view.close()])
def test_a_view_tells_of_its_base(stray, ask):
    with devmem.alloc(2 * KiB) as buf:
        view = buf[KiB:]
        stray(view.data, KiB, 2)
        with pytest.raises(devmem.CorruptionError, match="indices 2048 to 2049"):
            ask(view)


def test_a_write_on_another_queue_is_waited_for(rig, stray):
    other = rig.queue()
    with pytest.raises(devmem.CorruptionError, match="past the end"), devmem.alloc(KiB) as buf:
        buf.used_on(other)
        with devmem.alloc(32 * MiB, queue=other) as slow:
            slow.fill(1)
            stray(buf.data, KiB, 1, queue=other)
            buf.close()


@pytest.mark.parametrize("owner", [devmem.scope, devmem.Pool])
def test_an_owner_closes_everything_and_then_raises(stray, owner):
    with pytest.raises(devmem.CorruptionError, match="past the end"), owner():
        buffers = [devmem.alloc(10) for _ in range(3)]
        stray(buffers[1].data, 10, 1)
    assert all(each.closed for each in buffers)


def test_a_retained_buffer_is_checked_at_close_and_when_its_handle_goes(stray):
    with pytest.raises(devmem.CorruptionError, match="index 10"), devmem.alloc(10) as buf:
        handle = buf.data
        stray(handle, 10, 1)
    with pytest.raises(devmem.CorruptionError, match="index 11"), devmem.sanitize():
        stray(handle, 0, 10)  # The handle keeps the memory, so this one is in order.
        stray(handle, 11, 1)
        del handle


@pytest.mark.only("cuda")  # On OpenCL the launch is refused.
@pytest.mark.parametrize("check", [devmem.release_all, lambda: devmem.sanitize().__exit__(None, None, None)])
@pytest.mark.parametrize("between", [lambda: None, devmem.trim, lambda: devmem.alloc(80 * MiB).close()])
def test_a_write_after_close_is_found(late_writer, check, between):
    with devmem.zeros(100, np.int32) as buf:
        write, closed = late_writer(buf.data), here(-1)
    write(8, 4)
    devmem.context().synchronize()
    with devmem.to_device(np.arange(100, dtype=np.int32)) as newcomer:
        assert newcomer.get().tolist() == list(range(100))
    between()
    with pytest.raises(
        devmem.CorruptionError, match=rf"^4 bytes .* after it was closed at \S*{closed}, at index 2"
    ):
        check()


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("start", "nbytes"), [(-1, 1), (0, 4), (8 * MiB - 4, 4), (8 * MiB, 1), (3 * MiB, 8 * MiB // 7)]
)
def test_a_late_write_to_a_large_block_is_found_at_its_ends_or_if_it_is_long(late_writer, start, nbytes):
    with devmem.alloc(8 * MiB) as buf:
        write = late_writer(buf.data)
    write(start, nbytes)
    with pytest.raises(devmem.CorruptionError, match=rf"{nbytes:,} bytes? w.* at ind\w+ {start}\b"):
        devmem.release_all()


@pytest.mark.only("cuda")
@pytest.mark.skipif(not standin.loaded(), reason="needs the stand-in's counters")
def test_only_a_bounded_part_of_a_freed_block_is_downloaded():
    before = standin.downloaded_bytes()
    for _ in range(10):
        devmem.alloc(32 * MiB).close()
    devmem.trim()
    assert 0 < standin.downloaded_bytes() - before < 10 * MiB // 4


def test_damage_that_a_finalizer_finds_is_logged_and_raised_later(stray, caplog):
    with pytest.raises(devmem.CorruptionError, match="past the end"), devmem.sanitize(), devmem.scope():
        stray(devmem.alloc(10).data, 10, 1)
        gc.collect()
        assert "1 byte was written past the end" in caplog.text


def test_the_programs_own_error_comes_first(stray):
    with pytest.raises(KeyError) as caught, devmem.sanitize():
        buf = devmem.alloc(10)
        stray(buf.data, 10, 1)
        raise KeyError
    buf.close()
    assert "past the end" in caught.value.__notes__[0]


@pytest.mark.parametrize("limit", [1001, 3 * MiB])
def test_guards_do_not_count_against_a_pools_limit(stray, limit):
    with devmem.Pool(limit=limit), devmem.alloc(limit) as buf:
        with pytest.raises(devmem.OutOfMemoryError):
            devmem.alloc(KiB)
        stray(buf.data, limit, 1)
        with pytest.raises(devmem.CorruptionError, match=f"at index {limit}"):
            buf.get()


def test_the_quarantine_is_bounded_and_given_up_before_running_out():
    for _ in range(40):
        devmem.alloc(8 * MiB).close()
    assert devmem.snapshot().reserved_bytes <= 100 * MiB
    devmem.trim()
    assert devmem.snapshot().reserved_bytes == 0
    with devmem.Pool(limit=10 * MiB):
        for size in (9, 1, 9, 8):
            devmem.alloc(size * MiB).close()
    assert devmem.snapshot().reserved_bytes == 0


@pytest.mark.only("opencl")
def test_closing_behind_a_user_event_does_not_hang_and_is_checked_later(rig, stray):
    with pytest.raises(devmem.CorruptionError, match="past the end"), devmem.sanitize():
        with devmem.alloc(KiB) as buf:
            release = rig.write_late(buf.queue, buf.data, 1, KiB)
            stray(buf.data, KiB, 1)
        release()


def test_it_is_off_outside_its_block(stray):
    with devmem.sanitize(False), devmem.alloc(256 * KiB):
        assert devmem.snapshot().reserved_bytes == 256 * KiB
    with devmem.alloc(1) as buf:
        assert buf.get().tolist() == [255]


def test_the_environment_turns_it_on_and_damage_is_logged_at_exit():
    code = """
        import devmem
        from tests.core.sanitizer.conftest import write_at
        buf = devmem.alloc(10)
        write_at(buf.data, 10, 1)
    """
    assert (
        "CorruptionError: 1 byte was written past the end" in run(code, env={"DEVMEM_SANITIZE": " On"}).stderr
    )
    result = python("-c", "import devmem; devmem.alloc(1)", env={"DEVMEM_SANITIZE": "maybe"})
    assert "cannot read DEVMEM_SANITIZE='maybe'" in result.stderr

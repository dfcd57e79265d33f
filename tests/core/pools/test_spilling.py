"""`Pool(spill=True)`: what moves, what stays, and that no byte is lost."""

import gc
import random
import threading

import numpy as np
import pytest

import devmem
from tests import standin
from tests.support import KiB, MiB, here


def filled(byte, nbytes=MiB, **options):
    return devmem.to_device(np.full(nbytes, byte, np.uint8), **options)


def is_spilled(buffer):
    return buffer._allocation.host_copy is not None


def push_out(pool):
    """Spill all that can move."""
    limit, pool.limit = pool.limit, 0
    pool.limit = limit


@pytest.fixture
def pool(rig):
    with devmem.Pool(limit="4MiB", spill=True) as made:
        yield made


@pytest.mark.exact_figures
def test_ten_times_the_limit_is_kept_and_the_driver_never_holds_more(rig):
    devmem.context()
    before = rig.driver_bytes()
    with devmem.Pool(limit="4MiB", spill=True):
        history = []
        for byte in range(40):
            history.append(filled(byte))
            if rig.name == "cuda" and standin.loaded():  # PoCL's figure would include the spilled bytes.
                assert rig.driver_bytes() - before <= 4 * MiB
        now = devmem.snapshot()
        assert (now.live_bytes, now.live_count, now.spilled_bytes) == (4 * MiB, 4, 36 * MiB)
        assert now.reserved_bytes == now.live_bytes + now.retained_bytes + now.cached_bytes
        assert [(site.live_bytes, site.live_count) for site in now.sites] == [(40 * MiB, 40)]
        for byte in reversed(range(40)):
            assert (rig.read(history[byte].queue, history[byte].data, MiB) == byte).all()
    now = devmem.snapshot()
    assert (now.spilled_bytes, now.reserved_bytes, now.sites) == (0, 0, ())


def test_the_least_recently_used_goes_first(pool):
    buffers = [filled(byte) for byte in range(4)]
    buffers[0].fill(9)
    assert buffers[1].data is not None
    buffers += [filled(4), filled(5)]
    assert [is_spilled(each) for each in buffers] == [False, False, True, True, False, False]


HOST = np.arange(64 * 1024, dtype=np.int32).reshape(64, 1024)


def after(change):
    def use(buffer, host, rig):
        expected = host.copy()
        change(buffer, expected, rig)
        return buffer.get(), expected

    return use


def copied_out(buffer, host, rig):
    with devmem.alloc(host.shape, host.dtype) as copy:
        copy.copy_from(buffer)
        return copy.get(), host


def copied_in(buffer, expected, rig):
    expected[...] = 3
    with devmem.to_device(expected) as source:
        buffer.copy_from(source)


def on_another_queue(buffer, expected, rig):
    buffer.used_on(queue := rig.queue())
    rig.write(queue, buffer.data, 0, buffer.nbytes)
    expected[...] = 0


def from_its_array(buffer, host, rig):
    with devmem.to_device(buffer.array) as copy:
        return copy.get(), host


MEMBERS = {
    "data": lambda buffer, host, rig: (
        rig.read(buffer.queue, buffer.data, host.nbytes),
        host.view("u1").ravel(),
    ),
    "array": lambda buffer, host, rig: (buffer.array.get(), host),
    "get_async": lambda buffer, host, rig: (buffer.get_async(queue=rig.queue()).wait(), host),
    "set": after(
        lambda buffer, expected, rig: buffer.set(np.negative(expected[2:4], out=expected[2:4]), start=2)
    ),
    "set_async": after(lambda buffer, expected, rig: buffer.set_async(np.negative(expected, out=expected))),
    "fill": after(lambda buffer, expected, rig: (buffer.fill(7), expected.fill(7))),
    "as a source": copied_out,
    "as a target": after(copied_in),
    "used_on": after(on_another_queue),
    "to_device": from_its_array,
}


@pytest.mark.parametrize("rows", [slice(None), slice(8, 24)], ids=["whole", "view"])
@pytest.mark.parametrize("member", MEMBERS)
def test_every_member_of_a_spilled_buffer_and_of_its_views_works(pool, rig, member, rows):
    base = devmem.to_device(HOST)
    buffer = base if rows == slice(None) else base[rows]
    push_out(pool)
    assert is_spilled(base)
    found, expected = MEMBERS[member](buffer, HOST[rows], rig)
    np.testing.assert_array_equal(found, expected)
    assert not is_spilled(base)
    if buffer is not base:
        devmem.context().synchronize()
        push_out(pool)
        np.testing.assert_array_equal(base.get(start=24), HOST[24:])


def test_reading_describing_and_closing_leave_it_on_the_host(pool):
    buffer = devmem.to_device(HOST, label="field")
    push_out(pool)
    driver_allocs = devmem.snapshot().driver_allocs
    np.testing.assert_array_equal(buffer.get(), HOST)
    np.testing.assert_array_equal(buffer[8:24][1:].get(start=2, stop=5), HOST[11:14])
    np.testing.assert_array_equal(buffer.reshape(-1).view(np.int16).get(), HOST.ravel().view(np.int16))
    np.testing.assert_array_equal(buffer.get(out=np.empty_like(HOST, order="F")), HOST)
    buffer.get()[...] = 0  # What it gives is a copy.
    assert buffer[3][5].get() == HOST[3, 5] and buffer[2:2].get().shape == (0, 1024)
    assert buffer.queue is not None and "field" in repr(buffer) and buffer.detach() is buffer
    assert is_spilled(buffer) and not buffer.closed
    buffer.close()
    now = devmem.snapshot()
    assert (now.spilled_bytes, now.live_bytes, now.driver_allocs) == (0, 0, driver_allocs)
    with pytest.raises(devmem.ReleasedError):
        buffer.get()


@pytest.mark.parametrize("end", ["scope", "finalizer", "release_all"])
def test_every_owner_frees_a_spilled_buffer(pool, end, recwarn):
    with devmem.scope() as scope:
        buffers = [filled(byte) for byte in range(8)]
        assert devmem.snapshot().spilled_bytes == 4 * MiB
        if end != "scope":
            scope.keep(buffers)
    if end == "finalizer":
        buffers.clear()
        assert recwarn.pop(ResourceWarning)
    elif end == "release_all":
        assert devmem.release_all().spilled_bytes == 4 * MiB
    assert all(each.closed for each in buffers) and devmem.snapshot().sites == ()
    assert devmem.snapshot().spilled_bytes == 0


@pytest.mark.parametrize(
    "hold",
    [lambda buf: buf.data, lambda buf: buf.array, lambda buf: buf[4096:].data, lambda buf: buf.array[1:][1:]],
    ids=["data", "array", "view's data", "array's view"],
)
def test_a_buffer_stays_for_as_long_as_a_handle_lives(pool, hold):
    buffer = filled(1)
    for _ in range(2):  # The second time it has just come back.
        handle = hold(buffer)
        push_out(pool)
        assert not is_spilled(buffer)
        del handle
        push_out(pool)
        assert is_spilled(buffer) and (buffer.get() == 1).all()


def test_a_handle_retains_a_buffer_that_closes_in_a_pool_that_spills(pool, rig):
    with filled(1) as buffer:
        queue, handle = buffer.queue, buffer.data
    others = [filled(2) for _ in range(8)]
    assert devmem.snapshot().retained_bytes == MiB and (rig.read(queue, handle, MiB) == 1).all()
    del handle
    assert devmem.snapshot().retained_bytes == 0 and is_spilled(others[0])


def test_work_that_is_still_queued_is_in_the_spilled_copy(pool, rig):
    buffer, queue = filled(1), rig.queue()
    with rig.current(queue):
        release = rig.write_late(queue, buffer.data, 2, MiB)
    if rig.name == "opencl":  # Behind a user event it is passed over, as the wait could hang.
        others = [filled(3) for _ in range(8)]
        assert not is_spilled(buffer) and is_spilled(others[0])
        assert (others[0].array.get() == 3).all()
        release()
    push_out(pool)
    assert is_spilled(buffer) and (buffer.get() == 2).all()


def test_a_buffer_with_a_transfer_in_flight_stays(pool, rig):
    buffer, blocker, queue = filled(1), devmem.alloc(1), rig.queue()
    with rig.current(queue):
        release = rig.write_late(queue, blocker.data, 0, 1, until_released=True)
    with devmem.pinned(MiB) as host:
        host.array[:] = 2
        transfer = buffer.set_async(host, queue=queue)
        blocker = blocker.data
        others = [filled(3) for _ in range(6)]
        assert is_spilled(others[0]) and not is_spilled(buffer)
        release()
        transfer.wait()
    push_out(pool)
    assert is_spilled(buffer) and (buffer.get() == 2).all()


def test_a_transfer_that_nobody_waits_for_does_not_make_it_run_out(pool, rig):
    buffer, queue = filled(1, 3 * MiB), rig.queue()
    if rig.name == "cuda" and standin.loaded():
        standin.hold(queue.ptr)
    transfer = buffer.get_async(queue=queue)
    assert (filled(2, 3 * MiB).get() == 2).all() and (transfer.wait() == 1).all() and is_spilled(buffer)


def test_the_error_names_the_lines_that_handles_keep_and_nothing_is_spilled_in_vain(pool):
    idle = devmem.alloc(MiB)
    kept, line = [devmem.alloc(MiB) for _ in range(3)], here()
    arrays = [each.array for each in kept]
    with pytest.raises(devmem.OutOfMemoryError) as raised:
        devmem.alloc(2 * MiB)
    cause, held = str(raised.value).splitlines()[-2:]
    assert "cannot be spilled while an array or handle" in cause
    assert "3.0 MiB in 3 buffers" in held and line in held and not is_spilled(idle)
    del arrays
    devmem.alloc(4 * MiB).close()


def test_a_buffer_that_cannot_come_back_stays_whole(pool):
    first, second = filled(1, 3 * MiB), filled(2, 3 * MiB)
    handle = second.data
    with pytest.raises(devmem.OutOfMemoryError, match="array or handle"):
        first.fill(0)
    assert is_spilled(first) and (first.get() == 1).all()
    del handle
    assert (first.array.get() == 1).all()


def test_two_buffers_that_do_not_fit_together_can_be_copied(pool):
    first, second = filled(1, 3 * MiB), filled(2, 3 * MiB)
    first.copy_from(second)
    second.fill(3)
    second.copy_from(first)
    assert (first.get() == 2).all() and (second.get() == 2).all()


@pytest.mark.parametrize("pooling", ["on", "off"])
def test_whatever_fits_the_limit_together_can_be_used_together(rig, monkeypatch, pooling):
    monkeypatch.setenv("DEVMEM_POOL", pooling)
    devmem.context()
    rng, before = random.Random(0), rig.driver_bytes()
    with devmem.Pool(limit="8MiB", spill=True):
        sizes = [rng.choice([100, 40 * KiB, 300 * KiB, MiB, 3 * MiB, 6 * MiB]) for _ in range(24)]
        buffers = [filled(byte, size) for byte, size in enumerate(sizes)]
        for _ in range(100):
            chosen = rng.sample(range(24), 3)
            if sum(sizes[each] for each in chosen) <= 7.5 * MiB:
                arrays = [buffers[each].array for each in chosen]
                assert [array[-1:].get()[0] for array in arrays] == chosen
                del arrays
            if rig.name == "cuda" and standin.loaded() and not buffers[chosen[0]]._pool.allowance:
                assert rig.driver_bytes() - before <= 8 * MiB
        assert all((buffer.get() == byte).all() for byte, buffer in enumerate(buffers))


def test_a_limit_that_is_no_multiple_of_the_alignment_is_used_in_full(backend):
    with devmem.Pool(limit=1_000_001, spill=True):
        buffers = [filled(byte, 1_000_001) for byte in range(3)]
        assert [each.array[-1:].get()[0] for each in buffers] == [0, 1, 2]


def test_the_arrays_of_its_allocator_make_buffers_spill_and_never_move(pool, rig):
    buffer = filled(1, 3 * MiB)
    array = rig.library_array(pool.allocator, 2 * MiB)
    with pytest.raises(devmem.OutOfMemoryError):
        buffer.fill(0)
    assert devmem.snapshot().live_bytes == array.nbytes and is_spilled(buffer)


def test_empty_buffers_and_a_dropped_pool_work(backend):
    pool = devmem.Pool(limit="1MiB", spill=True)
    with devmem.scope():
        empty, first, second = pool.alloc(0), pool.zeros(MiB, "u1"), pool.zeros(MiB, "u1")
        del pool
        gc.collect()
        assert empty.array.size == 0 and not first.array.get().any() and is_spilled(second)
    assert devmem.snapshot().reserved_bytes == 0


@pytest.mark.exact_figures
def test_a_use_during_the_copy_keeps_the_buffer_on_the_device(pool, monkeypatch):
    buffer = filled(1)
    device = pool._inner.source
    download, uses = device.download_idle, [lambda: buffer.fill(2)]

    def download_then_use(*arguments):
        download(*arguments)
        while uses:
            (thread := threading.Thread(target=uses.pop())).start()
            thread.join()

    monkeypatch.setattr(device, "download_idle", download_then_use)
    push_out(pool)
    assert not is_spilled(buffer) and (buffer.get() == 2).all()
    uses.append(buffer.close)
    push_out(pool)
    assert buffer.closed and devmem.snapshot().sites == ()


def test_a_close_while_it_comes_back_frees_both_copies(pool, monkeypatch):
    buffer = filled(1)
    push_out(pool)
    monkeypatch.setattr(pool._inner.source.service_queue(), "upload", lambda *arguments: buffer.close())
    with pytest.raises(devmem.ReleasedError):
        buffer.fill(2)
    devmem.trim()
    now = devmem.snapshot()
    assert (now.spilled_bytes, now.reserved_bytes, now.retained_bytes, now.sites) == (0, 0, 0, ())


def test_the_sanitizer_checks_a_buffer_before_it_leaves_and_guards_it_when_it_returns(pool, rig):
    def overrun(buffer):
        if rig.name == "cuda":
            return rig.write(buffer.queue, buffer.data + buffer.nbytes, 0, 4)
        source = "kernel void last(global int *x, int n) { x[n] = 0; }"
        kernel = rig.cl.Program(buffer.context.handle, source).build().last
        return kernel(buffer.queue, (1,), None, buffer.data, np.int32(buffer.size))

    with devmem.sanitize():
        buffer = devmem.to_device(HOST)
        for _ in range(2):
            overrun(buffer)
            with pytest.raises(devmem.CorruptionError, match=r"past the end of the int32 \(64, 1024\)"):
                push_out(pool)
            pool.limit = "4MiB"
            push_out(pool)
            assert is_spilled(buffer)
        np.testing.assert_array_equal(buffer.array.get(), HOST)
        assert devmem.available_bytes() == 4 * MiB


def test_spill_takes_only_a_boolean(backend):
    with pytest.raises(TypeError, match="spill must be True or False, not 'no'"):
        devmem.Pool(spill="no")


def test_the_error_of_a_plain_pool_points_to_what_would_help(backend):
    with devmem.Pool(limit="4MiB"):
        with pytest.raises(devmem.OutOfMemoryError, match="map_batches") as raised:
            devmem.alloc(5 * MiB)
        assert "spill=True" not in str(raised.value)
        with devmem.alloc(3 * MiB), pytest.raises(devmem.OutOfMemoryError) as raised:
            devmem.alloc(3 * MiB)
        assert "spill=True" not in str(raised.value)
        with pytest.raises(devmem.OutOfMemoryError, match=r"Pool\(spill=True\)"), devmem.scope():
            _ = [devmem.alloc(MiB) for _ in range(5)]

"""Views give a buffer's bytes as NumPy's would, and own nothing."""

import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import devmem
from tests.support import KiB, MiB, eventually, held

pytestmark = pytest.mark.usefixtures("backend")

HOST = np.arange(6 * 4, dtype=np.int32).reshape(6, 4)
VIEWS = {
    "row": lambda x: x[1],
    "last row": lambda x: x[np.int64(-1)],
    "rows": lambda x: x[2:5],
    "clamped": lambda x: x[-2:99],
    "empty": lambda x: x[4:2],
    "nested": lambda x: x[1:][1:3][1],
    "reshaped": lambda x: x[1:3].reshape((-1, 2)),
    "flat": lambda x: x.reshape(24)[5:],
    "narrower": lambda x: x[3].view(np.uint8)[1:14],
    "wider": lambda x: x[1:].view("i8"),
    "unaligned": lambda x: x.reshape([-1]).view(np.uint8)[3:43].view(np.int32),
}
random_examples = settings(
    max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_every_member_of_a_view_acts_on_its_bytes_alone(take):
    model = HOST.copy()
    part = take(model)
    with devmem.to_device(HOST, label="base") as buf, devmem.scope():
        view = take(buf)
        assert type(view) is devmem.Buffer and view and len(view) == len(part)
        assert (view.shape, view.dtype, view.size, view.nbytes) == (
            part.shape,
            part.dtype,
            part.size,
            part.nbytes,
        )
        assert (view.label, view.context, view.queue) == ("base", buf.context, buf.queue)
        for read in (
            view.get(),
            view.array.get(),
            view.get_async().wait(),
            devmem.to_device(view.array).get(),
        ):
            np.testing.assert_array_equal(read, part)
        for value, write in enumerate(
            [view.set, view.set_async, lambda x: view.copy_from(devmem.to_device(x))]
        ):
            part[...] = value + 100
            write(part.copy())
            np.testing.assert_array_equal(buf.get(), model)
        view.fill(7)
        part[...] = 7
        np.testing.assert_array_equal(buf.get(), model)


def test_an_element_is_a_view_of_shape_nothing():
    with devmem.to_device(HOST) as buf:
        element = buf[2][3]
        assert (
            element.get() == 11 and element.shape == () and element and [len(row) for row in buf] == [4] * 6
        )
        for misuse, error in [(lambda: len(element), TypeError), (lambda: element[0], IndexError)]:
            with pytest.raises(error, match="no rows"):
                misuse()


def test_a_kernel_takes_the_data_of_an_aligned_view(rig):
    with devmem.zeros((4, KiB), np.uint8) as buf:
        rig.write(buf.queue, buf[1:3].data, 5, 2 * KiB)
        assert buf.get().max(axis=1).tolist() == buf.get().min(axis=1).tolist() == [0, 5, 5, 0]
        handle = buf[2].data
    assert held() == (0, 4 * KiB) and (rig.read(devmem.context().queue, handle, KiB) == 5).all()
    del handle
    assert held() == (0, 0)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda b: b[6], IndexError, "row 6 is out of range for a buffer of 6 rows"),
        (lambda b: b[-7], IndexError, "out of range"),
        (lambda b: b[2**70], IndexError, "out of range"),
        (lambda b: b[::2], ValueError, r"step 2.*\.array"),
        (lambda b: b[::-1], ValueError, r"step -1.*\.array"),
        (lambda b: b[1, 2], TypeError, r"\.array"),
        (lambda b: b[[1]], TypeError, r"\.array"),
        (lambda b: b[np.array([1])], TypeError, r"\.array"),
        (lambda b: b[True], TypeError, r"\.array"),
        (lambda b: b[1.0], TypeError, r"\.array"),
        (lambda b: b[...], TypeError, r"\.array"),
        (lambda b: b.__setitem__(0, 1), TypeError, r"set\(\)"),
        (lambda b: b.reshape((5, -1)), ValueError, r"24 elements, to \(5, -1\)"),
        (lambda b: b.reshape((-1, -1)), ValueError, "cannot reshape"),
        (lambda b: b.reshape((-4, -6)), ValueError, "cannot reshape"),
        (lambda b: b.reshape(2.5), TypeError, "integer"),
        (lambda b: b.view("S3"), ValueError, "16 bytes, does not divide into items of 3"),
        (lambda b: b.view(">i4"), ValueError, "Use int32"),
        (lambda b: b.view(object), TypeError, "Python objects"),
        (lambda b: devmem.batches(b, 2), TypeError, "views"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(misuse, error, words):
    with devmem.to_device(HOST) as buf:
        with pytest.raises(error, match=words):
            misuse(buf)
        assert (buf.get() == HOST).all()


def test_a_view_closes_with_its_base_and_closing_it_closes_nothing_else():
    with devmem.to_device(HOST) as buf:
        with buf[1:] as closed:
            inner = closed[1:]
        devmem.close([buf[0]])
        with pytest.raises(devmem.ReleasedError, match="this view"):
            closed.get()
        assert closed.closed and not buf.closed and (inner.get() == HOST[2:]).all()
    assert inner.closed and inner.shape == (4, 4) and held() == (0, 0)
    for use in (
        inner.get,
        lambda: inner.data,
        lambda: inner[0],
        lambda: buf.reshape(24),
        lambda: buf.view("u1"),
    ):
        with pytest.raises(devmem.ReleasedError, match="was closed at"):
            use()


def test_a_view_keeps_its_base_from_the_finalizer_and_only_the_base_leaks():
    before = devmem.snapshot()
    views = list(devmem.to_device(HOST))
    assert "held by views[" in devmem.why()
    assert (views[3].get() == HOST[3]).all()
    with pytest.warns(ResourceWarning, match="96 B buffer"):
        del views
    assert (devmem.snapshot() - before).leaked_count == 1 and held() == (0, 0)


def test_a_base_that_leaves_its_scope_only_as_a_view_is_no_leak():
    before = devmem.snapshot()
    with devmem.scoped(lambda: devmem.to_device(HOST).reshape(24))() as flat:
        assert flat.get().tolist() == list(range(24))
    assert held() == (0, 0) and (devmem.snapshot() - before).leaked_count == 0


@random_examples
@given(data=st.data(), is_full=st.booleans())
def test_overlapping_views_copy_as_numpy_does(data, is_full):
    model = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    count = data.draw(st.integers(0, 4096))
    to, source = [data.draw(st.integers(0, min(4096 - count, limit))) for limit in (4096, 40)][
        :: data.draw(st.sampled_from([1, -1]))
    ]
    with devmem.Pool(limit=4096 if is_full else None), devmem.to_device(model) as buf:
        buf[to : to + count].copy_from(data.draw(st.sampled_from([buf, buf.array]))[source : source + count])
        model[to : to + count] = model[source : source + count].copy()
        np.testing.assert_array_equal(buf.get(), model)


def test_the_librarys_arrays_are_copied_on_the_device(rig):
    array = rig.upload(HOST)
    with devmem.to_device(array[2:]) as buf, devmem.to_device(array, np.float32) as converted:
        assert (
            (buf.get() == HOST[2:]).all()
            and converted.dtype == np.float32
            and (converted.get() == HOST).all()
        )
        buf[:2].copy_from(array[:2])
        assert (buf.get() == HOST[[0, 1, 4, 5]]).all()
        with pytest.raises(ValueError, match=r"int32 \(6, 4\) to int32 \(4, 4\)"):
            buf.copy_from(array)
        with devmem.to_device(array[:0]) as empty:
            assert empty.shape == (0, 4)


def test_a_copy_from_an_array_runs_behind_its_work_and_outlives_it(rig):
    theirs, ours = rig.queue(), rig.queue()
    array = rig.upload(np.zeros(MiB, np.uint8), theirs)
    with devmem.alloc(MiB, queue=ours) as buf:
        release = rig.write_late(theirs, array.data, 5, MiB)
        with rig.current(theirs):
            buf.copy_from(array)  # It would hang here if it waited on the host.
        del array
        threading.Timer(0.1, release).start()
        newcomer = rig.upload(np.ones(MiB, np.uint8), theirs)
        assert (buf.get() == 5).all() and newcomer.size == MiB


class Producer:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_a_dlpack_producer_is_copied(rig):
    for array in [HOST, *[rig.upload(HOST)] * (rig.name == "cuda")]:
        with devmem.to_device(Producer(array)) as first, devmem.zeros(HOST.shape, HOST.dtype) as second:
            second.copy_from(Producer(array))
            assert (first.get() == HOST).all() and (second.get() == HOST).all()


@pytest.mark.only("opencl")
def test_strided_arrays_and_those_of_another_context_go_through_the_host(rig):
    for queue in (None, rig.foreign_queue()):
        for take in (lambda x: x, lambda x: x.T, lambda x: x[1:, 1::2], lambda x: x[::-1]):
            with devmem.to_device(take(rig.upload(HOST, queue))) as buf:
                np.testing.assert_array_equal(buf.get(), take(HOST))


@pytest.mark.only("opencl")
def test_opencl_data_needs_an_aligned_start_and_has_sub_regions(rig):
    with devmem.to_device(np.arange(KiB, dtype=np.int32)) as buf:
        with pytest.raises(ValueError, match=r"byte 4, .* multiple of \d+ bytes\. Use \.array"):
            buf[1:].data  # noqa: B018
        assert buf[1:1].data is None and buf[:3].data.size == 12
        region = buf[256:].data.get_sub_region(KiB, 8)
        assert rig.read(buf.queue, region, 8).view(np.int32).tolist() == [512, 513]
        with pytest.raises(rig.cl.LogicError, match="INVALID_VALUE"):
            buf.data.get_sub_region(4 * KiB, 1)
    assert held() == (0, 4 * KiB)
    region.release()
    assert eventually(lambda: held() == (0, 0))


@pytest.mark.only("opencl")
def test_a_kernel_argument_outlives_the_view_that_gave_it(rig):
    source = "kernel void mark(global uchar *x) { x[0] = 9; }"
    with devmem.zeros((8, KiB), np.uint8) as buf:
        kernel = rig.cl.Program(buf.context.handle, source).build().mark
        kernel.set_args(buf[3].data)
        others = [buf[row].data for row in (0, 1, 2, 4)]
        rig.cl.enqueue_nd_range_kernel(buf.queue, kernel, (1,), None)
        assert buf.get()[:, 0].tolist() == [0, 0, 0, 9, 0, 0, 0, 0] and len(others) == 4

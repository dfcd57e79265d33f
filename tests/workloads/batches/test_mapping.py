"""`map_batches`: its results, its batch sizes, and running out of memory."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import devmem
from tests.marks import needs
from tests.support import KiB, MiB, held, run
from tests.workloads.batches.test_batches import leftovers

DATA = np.random.default_rng(0).integers(0, 1000, (40, 256), np.int32)
NOTHING = ([], [], (0, 0))  # No file, thread or device memory.


def smooth(rows, reach=2):
    """Each row plus its neighbours, each with a weight of its own. Beyond the ends, the edge repeats."""
    padded = np.pad(rows, [(reach, reach)] + [(0, 0)] * (rows.ndim - 1), "edge")
    return sum((shift + 1) * padded[shift : shift + len(rows)] for shift in range(2 * reach + 1))


def on_device(function):
    """The stand-in runs no kernels, so the arithmetic is NumPy's."""
    return lambda batch: devmem.to_device(function(batch.get()))


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    length=st.integers(1, 40),
    rows=st.none() | st.integers(1, 45),
    overlap=st.integers(0, 12),
    fits=st.integers(1, 45),
    in_place=st.booleans(),
)
def test_the_result_equals_the_function_on_the_whole_array(backend, length, rows, overlap, fits, in_place):
    def function(batch):
        result = smooth(batch.get(), overlap)
        batch.fill(-1)  # A retry and the next batch must not see this.
        if len(batch) > fits + 2 * overlap:
            raise devmem.OutOfMemoryError("too large")
        batch.set(result)
        return batch

    source = DATA[:length].copy()
    result = devmem.map_batches(function, source, source if in_place else None, rows=rows, overlap=overlap)
    np.testing.assert_array_equal(result, smooth(DATA[:length], overlap), strict=True)
    assert (result is source) == in_place and held() == (0, 0)


def test_batches_overlap_on_both_sides_but_not_beyond_the_ends_and_no_row_is_read_twice(backend):
    class Source:
        shape, dtype = (10,), np.dtype(np.int64)

        def __getitem__(self, rows):
            reads.extend(range(10)[rows])
            return np.arange(10)[rows]

    seen, reads = [], []
    devmem.map_batches(lambda batch: seen.append(list(batch.get())) or batch, Source(), rows=4, overlap=1)
    assert seen == [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 8], [7, 8, 9]] and reads == list(range(10))


RESULTS = {
    "a view": (lambda batch, rig: batch.view(np.int16), DATA.view(np.int16)),
    "its array": (lambda batch, rig: batch.array, DATA),
    "the library's array": (lambda batch, rig: rig.upload(batch.get().sum(axis=1)), DATA.sum(axis=1)),
    "another dtype": (lambda batch, rig: devmem.to_device(batch.get() > 9), DATA > 9),
    "empty rows": (lambda batch, rig: devmem.alloc((len(batch), 0)), np.empty((40, 0), np.uint8)),
    "a NumPy array": (lambda batch, rig: batch.get()[:, ::2], DATA[:, ::2]),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_the_function_may_return(rig, kind):
    function, expected = RESULTS[kind]
    result = devmem.map_batches(lambda batch: function(batch, rig), DATA, rows=7, overlap=3)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert held() == (0, 0)


def test_a_tuple_of_sources_gives_a_tuple_and_a_buffer_from_outside_stays_open(rig):
    def add(batch):
        assert batch[0].queue is queue
        (view := scratch[: len(batch[0])]).set(batch[0].get() + batch[1].get()[:, None])
        return view

    queue = rig.queue()
    with devmem.alloc(DATA.shape, DATA.dtype) as scratch:
        result = devmem.map_batches(add, (DATA, np.arange(40, dtype=">i4")), rows=6, overlap=1, queue=queue)
        assert not scratch.closed
    np.testing.assert_array_equal(result, DATA + np.arange(40)[:, None])


@pytest.mark.only("cuda")
def test_the_librarys_array_is_read_behind_the_work_on_the_given_queue(rig):
    def function(batch):
        with queue:
            result = rig.cupy.empty(len(batch), np.uint8)
            rig.write_late(queue, result.data, next(numbers), len(batch))
        return result

    queue, numbers = rig.queue(), iter([1, 2])
    assert list(devmem.map_batches(function, DATA, rows=20, queue=queue)) == [1] * 20 + [2] * 20


def test_a_structured_dtype_keeps_its_padding(backend, tmp_path):
    dtype = np.dtype({"names": ["id", "größe"], "formats": ["u1", "f8"], "offsets": [0, 16], "itemsize": 32})
    source = np.zeros(9, dtype)
    source["größe"] = np.arange(9)
    result = devmem.map_batches(lambda batch: batch, source, tmp_path / "out.npy", rows=2, overlap=1)
    assert result.dtype == dtype and (np.load(tmp_path / "out.npy") == source).all()


def test_an_empty_source_calls_nothing(backend, tmp_path):
    for out in (None, tmp_path / "out.npy", np.empty((0, 256), np.int32)):
        result = devmem.map_batches(pytest.fail, DATA[:0], out)
        assert (result.shape, result.dtype) == ((0, 256), np.int32)


def test_it_halves_until_the_function_fits_and_leaks_nothing(backend):
    def greedy(batch):
        sizes.append(len(batch))
        assert held() == (batch.nbytes, 0)
        arrays = [devmem.alloc(batch.nbytes).array for _ in range(5)]
        return arrays and on_device(smooth)(batch)

    sizes = []
    with devmem.Pool(limit=83 * KiB), devmem.no_leaks():
        result = devmem.map_batches(greedy, DATA, rows=20, overlap=2)
        assert leftovers(backend)[:3] == NOTHING
    np.testing.assert_array_equal(result, smooth(DATA))
    assert sizes[:4] == [22, 12, 7, 9] and set(sizes[3:-1]) == {9}


def test_the_librarys_own_error_halves_it_too_and_the_hosts_does_not(rig):
    def too_large(batch):
        sizes.append(len(batch))
        if len(batch) > 10:
            rig.cupy.empty(1 << 40, np.uint8) if rig.name == "cuda" else rig.library_array(None, 1 << 40)
        return batch

    def too_large_for_the_host(batch):
        sizes.append(len(batch))
        raise MemoryError

    if "Oclgrind" in devmem.context().device.name:
        pytest.skip("it aborts at a request that is too large")
    sizes = []
    np.testing.assert_array_equal(devmem.map_batches(too_large, DATA), DATA)
    with pytest.raises(MemoryError):
        devmem.map_batches(too_large_for_the_host, DATA)
    assert sizes == [40, 20, 10, 10, 10, 10, 40]


@pytest.mark.parametrize("rows", [None, 40])
def test_the_error_says_when_one_row_with_its_overlap_does_not_fit(backend, rows):
    with devmem.Pool(limit=8 * KiB), pytest.raises(devmem.OutOfMemoryError) as raised:
        devmem.map_batches(on_device(smooth), DATA, rows=rows, overlap=2)
    assert "at row 2: one row with its overlap, 5 rows of 5.0 KiB in all, does not fit" in str(raised.value)
    assert "8.0 KiB limit" in str(raised.value) and leftovers(backend)[:3] == NOTHING


def test_a_retry_is_no_finding_and_the_last_failure_is(backend, examine):
    code = """
        import sys, numpy as np, devmem
        def greedy(batch):
            devmem.alloc(batch.nbytes * {})
            return batch
        with devmem.Pool(limit="1MiB"):
            devmem.map_batches(greedy, np.ones((64, 1 << 14), "u1"))
    """
    assert examine(code.format(20))[2]["findings"] == []
    assert [each["kind"] for each in examine(code.format(99))[2]["findings"]] == ["out_of_memory"]


WRONG = {
    "too few rows": (
        lambda batch: batch[1:-1],
        ValueError,
        r"shape \(12, 256\).* batch's 14\. Keep the overlap",
    ),
    "no rows": (lambda batch: batch[0][0], ValueError, r"shape \(\)"),
    "another dtype": (lambda batch: batch.view(np.float32), ValueError, "float32 rows .* after int32 rows"),
    "another row": (lambda batch: batch.reshape((-1, 2, 128)), ValueError, r"\(2, 128\), after .* \(256,\)"),
    "nothing": (lambda batch: None, TypeError, "None.* return the batch"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_result_gets_an_error_that_names_its_batch(backend, kind):
    wrong, error, words = WRONG[kind]
    functions = iter([lambda batch: batch] * 2 + [wrong])
    with pytest.raises(error, match=rf"for batch 2 \(rows 18 to 32\) the function returned .*{words}"):
        devmem.map_batches(lambda batch: next(functions)(batch), DATA, rows=10, overlap=2)
    assert leftovers(backend)[:3] == NOTHING


def test_the_functions_own_error_passes_with_a_note(backend):
    with pytest.raises(ZeroDivisionError) as raised:
        devmem.map_batches(lambda batch: 1 / 0, DATA, rows=10)
    assert raised.value.__notes__ == ["while map_batches() worked on batch 0 (rows 0 to 10)"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rows": 0}, ValueError, "rows must be at least 1"),
        ({"overlap": -1}, ValueError, "overlap must be at least 0"),
        ({"overlap": 1.5}, TypeError, "overlap must be an integer"),
        ({"function": DATA}, TypeError, "first argument is the function"),
        ({"queue": "default"}, TypeError, "queue must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(backend, options, error, words):
    with pytest.raises(error, match=words):
        devmem.map_batches(**{"function": pytest.fail, "source": DATA} | options)


def test_reading_computing_and_writing_overlap(backend):
    """The read of batch 2, the work on batch 1 and the write of batch 0 wait for one another."""
    meeting = threading.Barrier(3, timeout=20)

    class Dataset:
        shape, dtype = DATA.shape, DATA.dtype

        def __getitem__(self, rows):
            rows.start == 20 and meeting.wait()
            return DATA[rows]

        def __setitem__(self, rows, values):
            rows.start == 0 and meeting.wait()
            written.append(values)  # What it is given stays its own.

    def function(batch):
        (batch.get()[0] == DATA[10]).all() and meeting.wait()
        return batch

    written = []
    devmem.map_batches(function, Dataset(), Dataset(), rows=10)
    np.testing.assert_array_equal(np.concatenate(written), DATA)


STENCIL = """
    import numpy as np, devmem
    from tests.support import resident
    SHAPE, KIND = (256, 512, 512), {kind!r}
    plane = np.random.default_rng(0).integers(0, 9, SHAPE[1:]).astype(np.float32)
    def rows(start, stop):
        return plane + (np.arange(start, stop, dtype=np.float32) ** 2)[:, None, None]
    def laplace(field):
        result = np.zeros_like(field)
        result[1:-1] = field[2:] + field[:-2] - 6 * field[1:-1]
        result[1:-1] += sum(np.roll(field[1:-1], by, axis) for by in (1, -1) for axis in (1, 2))
        return result
    def function(batch):
        result = devmem.alloc(batch.shape, batch.dtype)
        if devmem.context().backend == "opencl":
            kernel(batch.queue, batch.shape, None, batch.data, result.data)
        else:  # The stand-in runs no kernels.
            result.set(laplace(batch.get()))
        return result
    if devmem.context().backend == "opencl":
        import pyopencl as cl
        kernel = cl.Program(devmem.context().handle, '''
        #define AT(z, y, x) a[((z) * 512 + ((y) & 511)) * 512 + ((x) & 511)]
        kernel void laplace(global const float *a, global float *b) {{
            int z = get_global_id(0), y = get_global_id(1), x = get_global_id(2);
            b[(z * 512 + y) * 512 + x] = z == 0 || z == get_global_size(0) - 1 ? 0 : AT(z - 1, y, x)
                + AT(z + 1, y, x) + AT(z, y - 1, x) + AT(z, y + 1, x) + AT(z, y, x - 1) + AT(z, y, x + 1)
                - 6 * AT(z, y, x);
        }}''').build().laplace
    if KIND == "h5py":
        import h5py
        file = h5py.File("data.h5", "w")
        source, out = file.create_dataset("in", SHAPE, "f4"), file.create_dataset("out", SHAPE, "f4")
        for z in range(256):
            source[z : z + 1] = rows(z, z + 1)
    else:
        source, out = "in.npy", "out.npy"
        with open(source, "wb") as file:
            np.lib.format.write_array_header_1_0(file, dict(descr="<f4", fortran_order=False, shape=SHAPE))
            file.writelines(rows(z, z + 1).data for z in range(256))
    if KIND == "memmap":
        source, out = np.load(source, mmap_mode="r"), np.lib.format.open_memmap(out, "w+", "f4", SHAPE)
    with devmem.Pool(limit="16MiB"):
        devmem.map_batches(function, rows(0, 8), overlap=1)  # The kernel is compiled at its first launch.
        before, sizes = resident(), []
        def measured(batch):
            sizes.append(resident() - before)
            return function(batch)
        result = devmem.map_batches(measured, source, out, overlap=1)
    assert max(sizes) < 64 << 20, max(sizes)
    whole = laplace(rows(0, 3))[1]
    assert not result[0].any() and not result[-1].any()
    assert all(np.array_equal(result[z], whole) for z in range(1, 255))
"""


@pytest.mark.parametrize("kind", ["npy", "memmap", "h5py"])
def test_a_stencil_on_16_times_the_limit_needs_no_size_and_the_host_never_holds_it(backend, kind, tmp_path):
    run(STENCIL.format(kind=kind), cwd=tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()


def test_in_a_pool_that_spills_it_pushes_other_buffers_out(backend):
    with devmem.Pool(limit=64 * KiB, spill=True):
        history = [devmem.to_device(DATA) for _ in range(3)]
        np.testing.assert_array_equal(devmem.map_batches(on_device(smooth), DATA, overlap=2), smooth(DATA))
        assert all((each.get() == DATA).all() for each in history)


def test_garbage_that_fills_the_pool_does_not_make_the_batches_small(rig):
    sizes = []
    with devmem.Pool(limit=MiB) as pool:
        cycle = [rig.library_array(pool.allocator, MiB)]
        cycle.append(cycle)
        del cycle
        devmem.map_batches(lambda batch: sizes.append(len(batch)) or batch, DATA)
    assert sizes == [40]


def test_without_a_limit_a_batch_is_still_small(backend):
    sizes = []
    source = np.broadcast_to(np.uint8(1), (100, MiB))
    devmem.map_batches(lambda batch: sizes.append(len(batch)) or devmem.alloc(len(batch)), source)
    assert sizes == [32, 32, 32, 4]


SLOW_JOB = """
import time, numpy as np, devmem
devmem.map_batches(lambda batch: time.sleep(SECONDS) or batch, np.ones(6), rows=1)
"""


@pytest.mark.only("opencl")
@needs("pseudo-terminal that Python can open")
@pytest.mark.parametrize(("seconds", "is_shown"), [(0.25, True), (0, False)])
def test_a_long_job_shows_a_bar_on_a_terminal(backend, seconds, is_shown):
    ours, theirs = os.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as terminal:
        subprocess.run(["stty", "rows", "24", "cols", "100"], stdin=terminal, check=True)
        code = f"SECONDS = {seconds}{SLOW_JOB}"
        subprocess.run([sys.executable, "-c", code], stderr=terminal, check=True, timeout=60)
        terminal.write(b"end")
        text = b""
        while not text.endswith(b"end"):
            text += os.read(screen.fileno(), 4096)
    assert (b"map_batches: 100%" in text and b"6/6" in text) if is_shown else text == b"end"


@pytest.mark.only("opencl")
def test_a_log_gets_no_bar_and_a_notebook_does(backend):
    assert run(f"SECONDS = 0.25{SLOW_JOB}").stderr == ""
    notebook = "import IPython; IPython.InteractiveShell.instance().kernel = object()\n"
    assert "map_batches: 100%" in run(f"{notebook}SECONDS = 0.25{SLOW_JOB}").stderr

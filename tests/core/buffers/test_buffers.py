"""Buffers hold, move and refuse data in the same way on every back end."""

import copy
import pickle

import numpy as np
import pytest

import devmem
from tests.support import GiB, held, here, run

pytestmark = pytest.mark.usefixtures("backend")

POINT = np.dtype([("x", "f4"), ("tag", "S3"), ("n", "i8")])
SAMPLES = {
    "matrix": np.arange(12, dtype=np.float32).reshape(3, 4),
    "fortran": np.asfortranarray(np.arange(12.0).reshape(3, 4)),
    "strided": np.arange(40)[::3],
    "big-endian": np.arange(5, dtype=">i4"),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int16),
    "bool": np.array([True, False, True]),
    "complex": np.array([1 + 2j], np.complex64),
    "dates": np.array(["2020-01-02"], "datetime64[D]"),
    "structured": np.array([(1.5, b"abc", 7), (2.5, b"d", -1)], POINT),
    "big-endian structured": np.array([(1.5, 7)], [("x", ">f4"), ("n", ">i2")]),
    "list": [[1, 2], [3, 4]],
}


@pytest.mark.parametrize("host", SAMPLES.values(), ids=SAMPLES)
def test_to_device_reads_back_the_same_values(host):
    with devmem.to_device(host) as buf:
        back = buf.get()
        assert back.flags.c_contiguous and back.dtype.isnative
        assert (buf.shape, buf.size, buf.nbytes) == (np.shape(host), back.size, back.nbytes)
        assert back.tolist() == np.asarray(host).tolist()


def test_zeros_clears_memory_that_was_used_before():
    with devmem.alloc(1000) as dirty:
        dirty.fill(255)
    with devmem.zeros(250, np.float32) as buf:
        assert not buf.get().any()


@pytest.mark.parametrize("count", [1, 5, 100_003])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("u1", 7),
        ("f4", 1.5),
        ("f8", -0.0),
        ("i2", -1),
        ("c16", 1 - 2j),
        (POINT, (1.5, b"ab", 9)),
        ("S3", b"abc"),
    ],
)
def test_fill_writes_every_element_and_no_neighbour(dtype, value, count):
    with devmem.alloc(count, dtype) as buf, devmem.zeros(count, dtype) as neighbour:
        buf.fill(value)
        assert buf.get().tobytes() == np.array(value, dtype).tobytes() * count
        assert not any(neighbour.get().tobytes())


@pytest.mark.parametrize("dtype", ["U", str, np.str_])
def test_a_string_dtype_without_a_length_gets_numpys(dtype):
    with devmem.zeros(3, dtype) as buf:
        assert buf.get().tolist() == [""] * 3 and buf.nbytes == 12


@pytest.mark.parametrize("shape", [3, (), (3,), (2, 0), (2, 3, 4), [2, 3], (np.int32(2), 3)], ids=str)
def test_every_way_to_write_a_dtype_gives_numpys_layout(shape):
    kinds = [np.dtype(code) for code in np.typecodes["All"] if code != "O"]
    spellings = [each for kind in kinds for each in (kind, kind.type, kind.char, kind.str[1:])]
    names = [name for name in np.sctypeDict if isinstance(name, str)]  # NumPy 1 has type numbers here too.
    spellings += [name for name in names if np.sctypeDict[name] is not np.object_ and name != "a"]
    for dtype in [*spellings, float, int, bool, np.dtype("f4", metadata={"unit": "m"})]:
        like = np.empty(shape, dtype)
        with devmem.alloc(shape, dtype) as buf:
            assert (buf.shape, buf.nbytes, buf.dtype) == (like.shape, like.nbytes, like.dtype), dtype
            assert (buf.dtype.type, buf.dtype.metadata) == (like.dtype.type, like.dtype.metadata), dtype


@pytest.mark.parametrize(
    "shape", [(-2, -2), (0, -1), (1 << 16,) * 4, ((1 << 30) - 1,) * 3, (0, 1 << 64)], ids=str
)
def test_an_impossible_shape_is_refused_though_its_product_may_look_small(shape):
    with pytest.raises(devmem.InvalidSizeError):
        devmem.alloc(shape, np.float32)


def test_a_subarray_dtype_adds_dimensions_as_in_numpy():
    with devmem.zeros(2, np.dtype((np.float32, 3))) as buf:
        assert (buf.shape, buf.dtype) == ((2, 3), np.float32)


def test_rows_are_written_and_read_in_place():
    with devmem.zeros((5, 2), np.int32) as buf:
        buf.set([[1, 2], [3, 4]], start=2)
        assert buf.get(start=1, stop=4).tolist() == [[0, 0], [1, 2], [3, 4]]
        assert buf.get(start=5).shape == (0, 2)
        out = np.ones((2, 4), np.int32)
        strided = out[:, ::2]
        assert buf.get(out=strided, start=2, stop=4) is strided
        assert out.tolist() == [[1, 1, 2, 1], [3, 1, 4, 1]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b: b.get(start=-1), ValueError, "out of range"),
        (lambda b: b.get(stop=5), ValueError, "out of range"),
        (lambda b: b.get(start=3, stop=2), ValueError, "out of range"),
        (lambda b: b.get(out=np.empty(4, np.int8)), ValueError, "writable uint8"),
        (lambda b: b.get(out=np.frombuffer(b"1234", np.uint8)), ValueError, "read-only"),
        (lambda b: b.set([1, 2], start=3), ValueError, "out of range"),
        (lambda b: b.set([1, 2]), ValueError, r"shape \(2,\)"),
        (lambda b: b.set(1), ValueError, "fill"),
        (lambda b: b.set(np.ones(4)), TypeError, "float64"),
        (lambda b: b.set([1, 2, 3, 256]), OverflowError, "256"),
        (lambda b: b.fill(-1), OverflowError, "-1"),
        (lambda b: b.fill(1.5), TypeError, "without changing"),
        (lambda b: b.fill(float("nan")), TypeError, "without changing"),
        (lambda b: b.fill([1, 2]), ValueError, "one value"),
        (lambda b: b.copy_from(np.ones(4)), TypeError, "set"),
        (lambda b: b.copy_from(devmem.zeros(4, np.int8)), ValueError, "int8"),
        (lambda b: b.used_on("queue"), ValueError, "needs a"),
        (lambda b: b.set(b.array), TypeError, "on a device"),
        (lambda b: devmem.alloc(1, np.float16).fill(100_000), OverflowError, "float16"),
        (lambda b: devmem.alloc(1, float).set([None]), TypeError, "object"),
        (pickle.dumps, TypeError, r"get\(\)"),
        (copy.copy, TypeError, r"get\(\)"),
        (copy.deepcopy, TypeError, r"get\(\)"),
        (np.asarray, TypeError, r"get\(\)"),
        (devmem.to_device, TypeError, r"get\(\)"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, error, words):
    with devmem.scope():
        buf = devmem.to_device([9, 8, 7, 6], np.uint8)
        with pytest.raises(error, match=words):
            call(buf)
        assert buf.get().tolist() == [9, 8, 7, 6]


def test_python_numbers_cast_by_value_and_arrays_by_kind():
    with devmem.alloc(2, np.uint64) as whole, devmem.alloc(2, np.float32) as real:
        whole.set([2**64 - 1, 3])
        assert whole.get().tolist() == [2**64 - 1, 3]
        whole.fill(2.0)
        assert whole.get().tolist() == [2, 2]
        real.set(np.array([0.5, 2]))
        assert real.get().tolist() == [0.5, 2]
        real.fill(2**70)
        assert real.get().tolist() == [2**70] * 2


def test_the_host_array_may_change_as_soon_as_set_returns():
    host = np.ones(1 << 22, np.uint8)
    with devmem.alloc(host.size) as buf:
        buf.set(host)
        host[:] = 2
        assert (buf.get() == 1).all()


def test_copy_from_works_within_a_device_and_to_another(backend):
    host = np.arange(1000.0)
    last = [info.id for info in devmem.devices() if info.id.startswith(backend)][-1]
    with devmem.scope():
        source, near = devmem.to_device(host), devmem.alloc(1000, float)
        far = devmem.context(last).alloc(1000, float)
        near.copy_from(source)
        far.copy_from(near)
        far.copy_from(far)
        assert (far.get() == host).all()


def test_object_dtypes_and_bad_labels_are_type_errors():
    for call in (
        lambda: devmem.alloc(1, object),
        lambda: devmem.to_device([{}]),
        lambda: devmem.alloc(1, label=3),
    ):
        with pytest.raises(TypeError):
            call()
    assert held() == (0, 0)


def test_an_empty_buffer_needs_no_memory():
    before = devmem.snapshot()
    with devmem.zeros((0, 5), np.float32) as buf:
        buf.fill(1)
        assert buf.array.shape == buf.get().shape == (0, 5)
        change = devmem.snapshot() - before
        assert (change.live_count, change.reserved_bytes, change.driver_allocs) == (1, 0, 0)
    assert devmem.snapshot().live_count == 0


def test_rows_past_four_gib_are_their_own():
    if devmem.context().device.total_bytes <= 4 << 30:
        pytest.skip("the device is too small")
    run(f"""
        import devmem
        with devmem.alloc(({4 * GiB // 8 + 2}, 8)) as buf:
            buf.set([[1] * 8] * 2, start=0)
            buf.set([[2] * 8] * 2, start={4 * GiB // 8})
            assert buf.get(stop=2).max() == 1 and buf.get(start={4 * GiB // 8}).min() == 2
            assert "4.0 GiB live" in str(devmem.snapshot())
    """)


def test_data_and_array_are_the_buffers_own_memory(rig):
    with devmem.zeros((2, 3), np.uint8) as buf:
        rig.write(buf.queue, buf.data, 5, 4)
        assert buf.array.get().tolist() == buf.get().tolist() == [[5, 5, 5], [5, 0, 0]]


def test_use_after_close_names_both_lines():
    buf, made = devmem.alloc((2, 3), np.int16, label="grid"), here()
    buf.close()
    closed = here(-1)
    buf.close()
    uses = [
        lambda: buf.data, lambda: buf.array, lambda: buf.queue, buf.get, buf.detach, buf.__enter__,
        lambda: buf.set(0), lambda: buf.fill(0), lambda: buf.copy_from(buf), lambda: buf.used_on(None),
        buf.__dlpack__,
    ]  # fmt: skip
    for use in uses:
        with pytest.raises(
            devmem.ReleasedError, match=f"'grid' allocated at .*{made} .* closed at .*{closed} "
        ):
            use()
    assert (buf.shape, buf.dtype, buf.size, buf.nbytes, buf.label) == ((2, 3), np.int16, 6, 12, "grid")
    assert buf.closed and buf.context is devmem.context() and "closed" in repr(buf)


@pytest.mark.parametrize(
    "fields",
    [[("xyz", ">i4", (3,))], [("xyz", [("x", ">i4")], (3,))], [("xyz", [("x", ">i4", (3,))])]],
    ids=["subarray", "subarray of records", "record of a subarray"],
)
def test_big_endian_subarray_fields_reach_the_device_swapped(fields, tmp_path):
    host = np.arange(6, dtype=">i4").view(fields)
    np.save(tmp_path / "host.npy", host)
    with devmem.to_device(host) as copied, devmem.zeros(2, fields) as written:
        written.set(host)
        results = [copied.get(), written.get()]
        written.fill(host[1])
        assert written.get().view(np.int32).tolist() == [3, 4, 5] * 2
    for source in (host, tmp_path / "host.npy", np.load(tmp_path / "host.npy", mmap_mode="r")):
        results += [batch.get() for batch in devmem.batches(source, 2)]
    assert [each.view(np.int32).tolist() for each in results] == [list(range(6))] * 5

"""Every kind of source gives the rows that NumPy gives, and every bad one a reason."""

import gzip
import os
import pickle
import warnings

import numpy as np
import pytest
from numpy.lib import format as npy_format

import devmem
from tests.support import WINDOWS, MiB, run

TABLE = np.arange(35 * 6, dtype=np.float32).reshape(35, 6)
MIXED = np.dtype([("id", ">i4"), ("xy", "<f8", (2,)), ("tag", "S3")])
RECORDS = np.array([(i, (i / 2, -i), b"%d" % i) for i in range(35)], MIXED)
ARRAYS = {
    "plain": TABLE,
    "one dimension": TABLE[:, 0].copy(),
    "fortran": np.asfortranarray(TABLE),
    "fortran in 3-D": np.asfortranarray(TABLE.reshape(35, 2, 3)),
    "big-endian": TABLE.astype(">f8"),
    "big-endian fortran": np.asfortranarray(TABLE.astype(">i2")),
    "structured": RECORDS,
    "structured fortran": np.asfortranarray(np.stack([RECORDS, RECORDS[::-1]], 1)),
    "dates": np.arange(35).astype("M8[D]"),
    "text": np.arange(35).astype(">U2"),
    "booleans": TABLE % 3 == 0,
    "zero rows": TABLE[:0],
    "zero columns": TABLE[:, :0],
}


def check(source, expected, rows=8):
    stream = devmem.batches(source, rows)
    parts = [batch.get() for batch in stream]
    assert len(stream) == len(parts) == -(-len(expected) // rows)
    for index, part in enumerate(parts):
        wanted = expected[index * rows :][:rows].astype(expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(part, wanted, strict=True)


def save(path, array, version=None):
    with open(path, "wb") as file, warnings.catch_warnings(action="ignore"):
        npy_format.write_array(file, array, version)
    return path


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_files_of_every_version_and_maps_give_the_same_rows(backend, tmp_path, name):
    array = ARRAYS[name]
    check(array, array)
    for version in [(1, 0), (2, 0), (3, 0)]:
        check(save(tmp_path / "a.npy", array, version), array)
    check(np.load(tmp_path / "a.npy", mmap_mode="r"), array)


@pytest.mark.parametrize("shape", [(9000, 70), (300, 5000)])
def test_tall_and_wide_fortran_files(backend, tmp_path, shape):
    array = np.asfortranarray(np.random.default_rng(0).random(shape))
    check(save(tmp_path / "a.npy", array), array, rows=shape[0] // 7)


@pytest.mark.parametrize("names", [["温度", "é\\x", "😀"], [f"column_{i}" for i in range(4000)]])
def test_headers_that_need_a_later_version(backend, tmp_path, names):
    array = np.arange(9 * len(names), dtype="i2").view([(name, "i2") for name in names])
    check(save(tmp_path / "a.npy", array), array)


def test_views_of_a_map(backend, tmp_path):
    mapped = np.load(save(tmp_path / "a.npy", TABLE), mmap_mode="r")
    for view in (mapped[3:], mapped[::-2, 1:4], mapped.T, np.asarray(mapped)):
        check(view, np.array(view))


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_streaming_keeps_the_changes_made_to_a_map(backend, tmp_path, mode):
    mapped = np.load(save(tmp_path / "a.npy", TABLE), mmap_mode=mode)
    mapped += 1
    check(mapped, TABLE + 1)
    np.testing.assert_array_equal(mapped, TABLE + 1)


def test_paths_as_people_type_them(backend, tmp_path, monkeypatch):
    path = save(tmp_path / "My Data.NPY", TABLE)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))
    for source in (path, str(path), os.fsencode(path), "~/My Data.NPY"):
        check(source, TABLE)
    monkeypatch.chdir(tmp_path)
    stream = devmem.batches("My Data.NPY", 35)
    monkeypatch.chdir("/")
    np.testing.assert_array_equal(next(stream).get(), TABLE)


def test_h5py_datasets(backend, tmp_path):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("plain", "big-endian", "structured", "booleans", "one dimension"):
            check(file.create_dataset(name, data=ARRAYS[name], compression="gzip"), ARRAYS[name])
        check(file.create_dataset("empty", (0, 3), "f4"), TABLE[:0])
        holes = file.create_dataset("holes", (35, 6), "f4", chunks=(8, 6), fill_time="never")
        holes[:16] = TABLE[:16]
        check(holes, holes[:])
        vectors = file.create_dataset("vectors", (35,), ("f4", (6,)))
        vectors[...] = TABLE
        check(vectors, TABLE)
        with pytest.raises(ValueError, match=r"a\.h5:/plain has 35 rows.*a\.h5:/empty has 0"):
            devmem.batches((file["plain"], file["empty"]), 8)


def test_a_tuple_of_sources_yields_tuples(backend, tmp_path):
    pairs = [(x.get(), y.get()) for x, y in devmem.batches((save(tmp_path / "x.npy", TABLE), TABLE[:, 1]), 8)]
    np.testing.assert_array_equal(np.concatenate([x for x, _ in pairs]), TABLE)
    np.testing.assert_array_equal(np.concatenate([y for _, y in pairs]), TABLE[:, 1])
    assert [type(each) for each in devmem.batches((TABLE,), 35)] == [tuple]


def huge_header(file):
    npy_format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 99)})


def cut(length):
    return lambda file: (np.save(file, TABLE), file.truncate(length))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (cut(500), "truncated.*840 bytes"),
        (cut(40), "truncated"),
        (cut(3), "truncated"),
        (cut(0), "empty"),
        (huge_header, "truncated"),
        (lambda file: np.savetxt(file, TABLE), "text"),
        (lambda file: file.write("1,2\r\n".encode("utf-16")), "text"),
        (lambda file: np.savez(file, TABLE), r"\.npz"),
        (lambda file: np.save(file, np.array([{}, {}])), "pickled"),
        (lambda file: pickle.dump(TABLE, file), "pickle"),
        (lambda file: file.write(gzip.compress(b"1")), "gzip"),
        (lambda file: file.write(TABLE.tobytes()), "memmap"),
        (lambda file: np.save(file, 3.0), "no rows"),
        (lambda file: file.write(b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), "damaged"),
        (lambda file: file.write(b"\x93NUMPY\x01\x00\x04\x00{'a\n"), "damaged"),
        (lambda file: file.write(b"\x93NUMPY\x09\x00\x04\x00"), r"version 9\.0"),
    ],
)
def test_a_bad_file_is_named_with_its_cause_at_the_call(tmp_path, write, cause):
    with open(tmp_path / "bad.npy", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=rf"bad\.npy: .*{cause}"):
        devmem.batches(tmp_path / "bad.npy", 8)


def test_other_bad_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        devmem.batches(tmp_path / "missing.npy", 8)
    with pytest.raises(ValueError, match="folder"):
        devmem.batches(tmp_path, 8)
    with pytest.raises(ValueError, match=r"unequal.*x\.npy has 35 rows, an array has 34"):
        devmem.batches((save(tmp_path / "x.npy", TABLE), TABLE[1:]), 8)
    np.savez(tmp_path / "a.npz", TABLE)
    with np.load(tmp_path / "a.npz") as archive, pytest.raises(ValueError, match=r"a\.npz.*archive"):
        devmem.batches(archive, 8)


def test_a_file_that_changes_under_the_stream_is_an_error(backend, tmp_path):
    stream = devmem.batches(path := save(tmp_path / "a.npy", TABLE), 8)
    with pytest.raises(ValueError, match="truncated while"):
        for _ in stream:
            os.truncate(path, 200)
    save(path, TABLE[1:])
    with pytest.raises(ValueError, match="changed"):
        next(stream)


def test_a_source_that_gives_too_few_rows_is_an_error(backend):
    class Short:
        shape, dtype = TABLE.shape, TABLE.dtype

        def __getitem__(self, rows):
            return TABLE[rows][:1]

    with pytest.raises(ValueError, match=r"rows 0 to 8 should be float32 \(8, 6\)"):
        next(devmem.batches(Short(), 8))


def stream_sparse_file(tmp_path, rows, source, fortran=False):
    """Peak growth of RSS while a sparse file streams under a limit, with marked rows checked."""
    path, columns = tmp_path / "large.npy", 7225
    marked = [0, rows - 1] + [(1 << bit) // (4 * columns) + step for bit in (31, 32) for step in (0, 1)]
    marked = sorted(row for row in marked if row < rows)
    mapped = npy_format.open_memmap(path, "w+", np.float32, (rows, columns), fortran)
    for row in marked:
        mapped[row, ::289] = row + 1
    del mapped
    code = f"""
        import numpy as np, devmem
        from tests.support import resident
        sizes = []
        path, marked, seen = {str(path)!r}, {marked}, 0
        devmem.context()
        before = resident()
        for batch in devmem.batches({source}, 1024):
            for row in [row for row in marked if seen <= row < seen + batch.shape[0]]:
                expected = np.zeros({columns})
                expected[::289] = row + 1
                assert (batch.get(start=row - seen, stop=row - seen + 1) == expected).all(), row
                marked.remove(row)
            seen += batch.shape[0]
            sizes.append(resident())
        assert seen == {rows} and not marked
        if {not WINDOWS}:  # Linux also knows the peak between two batches.
            with open("/proc/self/status") as lines:
                sizes += [int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")]
        print(max(sizes) - before)
    """
    try:
        return int(run(code, env={"DEVMEM_LIMIT": "256MiB"}, timeout=300).stdout)
    finally:
        path.unlink()


def test_a_file_past_4_gib_streams_in_little_memory(backend, tmp_path, soak):
    assert stream_sparse_file(tmp_path, 330_000 if soak else 150_000, "path") < 400 * MiB


@pytest.mark.only("opencl")
@pytest.mark.parametrize("fortran", [False, True])
def test_a_memory_map_does_not_stay_resident(backend, tmp_path, fortran):
    assert stream_sparse_file(tmp_path, 20_000, "np.load(path, mmap_mode='r')", fortran) < 250 * MiB

"""Where `map_batches` writes, and that it loses nothing there."""

import errno
import os
import shutil

import numpy as np
import pytest

import devmem
from tests.marks import needs
from tests.support import WINDOWS, run
from tests.workloads.batches.test_batches import leftovers
from tests.workloads.batches.test_mapping import DATA, NOTHING, on_device, smooth

pytestmark = pytest.mark.usefixtures("backend")
SMOOTH = smooth(DATA)


def smoothed(source, out):
    return devmem.map_batches(on_device(smooth), source, out, rows=3, overlap=2)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    return tmp_path / "data.npy"


def test_a_path_appears_only_when_it_is_complete_and_gives_a_read_only_map(tmp_path, monkeypatch):
    def function(batch):
        assert not (tmp_path / "ré sult.NPY").exists()
        monkeypatch.chdir("/")
        return batch

    monkeypatch.chdir(tmp_path)
    result = devmem.map_batches(function, DATA, "ré sult.NPY", rows=7)
    assert (
        type(result) is np.memmap and not result.flags.writeable and os.listdir(tmp_path) == ["ré sult.NPY"]
    )
    np.testing.assert_array_equal(result, DATA, strict=True)
    np.save(tmp_path / "plain.npy", DATA)
    assert (tmp_path / "ré sult.NPY").read_bytes() == (tmp_path / "plain.npy").read_bytes()
    assert (tmp_path / "ré sult.NPY").stat().st_mode == (tmp_path / "plain.npy").stat().st_mode


@needs("permission bits")
def test_an_older_file_keeps_its_permissions_and_a_link_to_it_stays_a_link(path):
    path.chmod(0o640)
    (link := path.with_name("link.npy")).symlink_to(path)
    smoothed(DATA, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and (np.load(path) == SMOOTH).all()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_leaves_an_older_file_whole(backend, path, error):
    def function(batch):
        if (batch.get()[0] == DATA[30]).all():
            raise error
        batch.fill(0)
        return batch

    before = path.read_bytes()
    with pytest.raises(error):
        devmem.map_batches(function, path, path, rows=10)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
    assert leftovers(backend)[:3] == NOTHING


@pytest.mark.parametrize("rows", [1, 1000])
@needs("limit on a file's size")
def test_a_write_that_fails_leaves_an_older_file_whole(path, rows):
    """The limit on a file's size starts half way, as a disk may fill up. Large writes are in a thread."""
    code = f"""
        import errno, resource, numpy as np, pytest, devmem
        def function(batch):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20 if calls else -1, -1))
            calls.append(1)
            return batch
        calls = []
        with pytest.raises(OSError) as raised:
            devmem.map_batches(function, np.ones((4000, 1024), "u1"), "data.npy", rows={rows})
        assert raised.value.errno == errno.EFBIG and "while writing rows" in raised.value.__notes__[0]
    """
    run(code, cwd=path.parent)
    assert (np.load(path) == DATA).all() and os.listdir(path.parent) == [path.name]


def test_a_disk_that_is_too_small_is_noticed_at_the_first_batch(path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(path)._replace(free=1024)
    )
    with pytest.raises(
        OSError, match=r"the result takes 40\.0 KiB, and its disk has 1\.0 KiB free"
    ) as raised:
        smoothed(DATA, path)
    assert raised.value.errno == errno.ENOSPC and os.listdir(path.parent) == [path.name]


def mapped(path):
    return np.load(path, mmap_mode="r+")


IN_PLACE = {
    "path onto path": lambda path: (path, path),
    "map onto path": lambda path: (mapped(path), path),
    "path onto map": lambda path: (path, mapped(path)),
    "map onto another map": lambda path: (mapped(path), mapped(path)),
    "map onto itself": lambda path: (mapped(path),) * 2,
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_writing_over_the_source_is_right(path, kind):
    if WINDOWS and kind == "map onto path":
        with pytest.raises(PermissionError, match="open or mapped"):
            devmem.map_batches(pytest.fail, *IN_PLACE[kind](path))
        assert (np.load(path) == DATA).all() and os.listdir(path.parent) == [path.name]
    else:
        np.testing.assert_array_equal(smoothed(*IN_PLACE[kind](path)), SMOOTH)
        np.testing.assert_array_equal(np.load(path), SMOOTH)


def test_a_result_that_cannot_take_its_name_is_not_lost(tmp_path):
    def function(batch):
        (tmp_path / "out.npy").mkdir(exist_ok=True)
        return batch

    with pytest.raises(OSError) as raised:
        devmem.map_batches(function, DATA, tmp_path / "out.npy")
    (kept,) = tmp_path.glob(".devmem-*.npy")
    assert kept.name in raised.value.__notes__[0] and (np.load(kept) == DATA).all()


def test_an_h5py_dataset_may_be_written_over_itself(tmp_path):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=(8, 256), compression="gzip")
        assert smoothed(file["x"], out := file["x"]) is out
        np.testing.assert_array_equal(file["x"], SMOOTH)


SHIFTED = {
    "later rows": lambda array, path: (array[:-9], array[9:]),
    "reversed": lambda array, path: (array, array[::-1]),
    "another map": lambda array, path: (mapped(path)[:-9], mapped(path)[9:]),
    "a path": lambda array, path: (path, mapped(path)[::-1]),
    "the second source": lambda array, path: ((array, array[::-1]), array),
}


@pytest.mark.parametrize("kind", SHIFTED)
def test_any_other_overlap_is_refused_before_anything_is_written(path, kind):
    array = DATA.copy()
    with pytest.raises(ValueError, match="not row for row"):
        devmem.map_batches(pytest.fail, *SHIFTED[kind](array, path))
    assert (array == DATA).all() and (np.load(path) == DATA).all()


def test_separate_parts_of_one_array_or_file_are_no_overlap(path):
    array = DATA.copy()
    smoothed(array[:, :128], array[:, 128:])
    smoothed(mapped(path)[:20], mapped(path)[20:])
    assert (array[:, 128:] == SMOOTH[:, :128]).all() and (np.load(path)[20:] == smooth(DATA[:20])).all()


@pytest.mark.parametrize(
    "out", [np.empty((40, 256), np.int32), np.empty((40, 256), ">f8", "F"), [None] * 40], ids=type
)
def test_out_is_filled_and_returned(out):
    assert smoothed(DATA, out) is out
    np.testing.assert_array_equal(out, SMOOTH)


def test_a_copy_on_write_map_keeps_what_was_written(path):
    np.testing.assert_array_equal(smoothed(DATA, np.load(path, mmap_mode="c")), SMOOTH)


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.zeros((40, 256, 256), np.int32), ValueError, r"batch 0 .* will have \(40, 256\)"),
        (np.zeros((40, 256), bool), TypeError, "batch 0 .* holds bool, which would lose"),
        (np.zeros((40, 256), np.int8), OverflowError, "does not fit"),
    ],
)
def test_an_out_that_would_change_the_result_is_refused(out, error, words):
    with pytest.raises(error, match=words):
        smoothed(DATA, out)
    assert not out.any()


def test_a_bad_out_is_refused_before_any_work(tmp_path):
    for out, error, words in [
        (np.zeros((39, 256)), ValueError, r"\(39, 256\), and the source has 40 rows"),
        (np.broadcast_to(0, (40, 256)), ValueError, "read-only"),
        (3, TypeError, "not a int"),
        (tmp_path, ValueError, "it is a folder"),
        (tmp_path / "out.h5", ValueError, "pass its dataset"),
        (tmp_path / "missing" / "out.npy", FileNotFoundError, r"missing[/\\]+out\.npy"),
    ]:
        with pytest.raises(error, match=words):
            devmem.map_batches(pytest.fail, DATA, out)
    assert not os.listdir(tmp_path)


@needs("pipes among its files")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.npy")
    with pytest.raises(ValueError, match="not a regular file"):
        devmem.map_batches(pytest.fail, DATA, tmp_path / "pipe.npy")

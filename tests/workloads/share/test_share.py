"""`share`: one copy of the data, whoever reads it and however they end."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import devmem
from tests.marks import needs
from tests.support import WINDOWS, GiB, MiB, here, python, run

# Some of these measure all of /dev/shm. Every test that shares much data must be in their group.
pytestmark = [pytest.mark.timeout(120), pytest.mark.xdist_group("shm")]

DATA = np.arange(600 * 500, dtype=np.float64).reshape(600, 500)
VIEWS = [
    lambda a: a,
    lambda a: a[100:200],
    lambda a: a[::-3, 7],
    lambda a: a.T,
    lambda a: a[1:].view(np.int64),
    lambda a: a[:0],
]


@pytest.fixture(scope="module")
def workers():
    with devmem.Workers() as made:
        yield made


def shm_used():
    if WINDOWS:
        return sum(each.stat().st_size for each in Path(tempfile.gettempdir()).glob("devmem-share-*"))
    return psutil.disk_usage("/dev/shm").used


@pytest.mark.parametrize(
    "array",
    [
        DATA,
        DATA.T,
        DATA[::2, ::-1],
        DATA.astype(">f4"),
        DATA[:0],
        np.array(2.5),
        np.broadcast_to(DATA, (5, 600, 500)),
        np.arange(9).astype("M8[s]"),
        np.array([(1, b"a"), (2, b"b")], [("n", "i2"), ("s", "S1")]),
        [[1, 2], [3, 4]],
    ],
)
def test_a_share_equals_its_array_here_and_in_a_worker(workers, array):
    with devmem.share(array) as shared:
        np.testing.assert_array_equal(shared, array, strict=True)
        assert workers.submit(lambda a: a.tobytes(), shared).result() == np.asarray(array).tobytes()


def test_a_share_cannot_be_written(workers):
    with devmem.share(DATA) as shared:
        with pytest.raises(ValueError, match="WRITEABLE"):
            shared.setflags(write=True)
        with pytest.raises(ValueError, match="read-only"):
            workers.submit(lambda a: a.fill(0), shared).result()


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_pickled_by_reference(workers, view):
    with devmem.share(DATA) as shared:
        assert len(pickle.dumps(view(shared))) < 1000
        np.testing.assert_array_equal(workers.submit(np.array, view(shared)).result(), view(DATA))


def test_plain_views_and_closures_reach_workers_by_reference(workers):
    def maps_a_share(array):
        name = "devmem-share-" if os.name == "nt" else "/dev/shm/#"
        files = [each.path for each in psutil.Process().memory_maps() if name in each.path]
        return bool(files), float(array.sum())

    with devmem.share(DATA) as shared:
        for view in (np.asarray, lambda a: sliding_window_view(a, 3, 0)):
            assert workers.submit(maps_a_share, view(shared)).result() == (True, view(DATA).sum())
        assert workers.submit(lambda: maps_a_share(shared)).result() == (True, DATA.sum())
    assert workers.submit(maps_a_share, DATA).result() == (False, DATA.sum())


def test_what_is_computed_from_a_share_is_an_ordinary_array():
    with devmem.share(DATA) as shared:
        assert type(shared + 1) is np.ndarray and type(shared.sum()) is np.float64
        pickled = pickle.dumps([shared.copy(), shared[[3, 1]], shared @ shared.T])
    for found, expected in zip(pickle.loads(pickled), [DATA, DATA[[3, 1]], DATA @ DATA.T], strict=True):
        np.testing.assert_array_equal(found, expected)


def test_after_exit_views_stay_valid_and_unpickling_is_refused(workers):
    before = shm_used()
    with devmem.share(DATA) as shared:
        line, view, pickled = here(-1), shared[5:], pickle.dumps(shared)
    with devmem.share(DATA + 1):  # It takes the same descriptors.
        with pytest.raises(devmem.ReleasedError, match=line):
            pickle.loads(pickled)
        assert isinstance(workers.submit(len, view).exception(), devmem.ReleasedError)
    del shared
    np.testing.assert_array_equal(view, DATA[5:])
    assert shm_used() - before < 2 * DATA.nbytes


def test_the_memory_goes_with_the_last_view():
    before = shm_used()
    with devmem.share(np.zeros(64 * MiB, np.uint8)) as shared:
        pass
    assert shm_used() - before > 60 * MiB
    del shared
    assert shm_used() - before < 4 * MiB


def test_workers_add_no_private_copy_of_a_gibibyte():
    def read(array):
        total, memory = int(array.sum()), psutil.Process().memory_info()
        return total, memory.vms if os.name == "nt" else memory.rss - memory.shared

    count = GiB // 8
    with devmem.share(np.ones(count, np.int64)) as shared, devmem.Workers(2) as pool:
        for total, private in pool.map(read, [shared, shared]):
            assert total == count and private < 100 * MiB


@pytest.mark.parametrize("view", VIEWS[:-1])
def test_a_read_only_map_is_shared_as_it_is(workers, tmp_path, view):
    np.save(path := tmp_path / "a b.npy", DATA)

    def read(array):
        return np.array(array), [each.path for each in psutil.Process().memory_maps()]

    with devmem.share(view(np.load(path, mmap_mode="r"))) as shared:
        found, mapped = workers.submit(read, shared).result()
        if not WINDOWS:  # It deletes no file that is mapped.
            path.unlink()
        np.testing.assert_array_equal(workers.submit(np.array, shared).result(), view(DATA))
    np.testing.assert_array_equal(found, view(DATA))
    assert str(path) in mapped


def test_a_map_that_no_longer_matches_its_file_is_copied(workers, tmp_path):
    np.save(path := tmp_path / "a.npy", DATA)
    changed = np.load(path, mmap_mode="c")
    changed += 2
    with devmem.share(changed) as shared:
        assert workers.submit(np.sum, shared).result() == (DATA + 2).sum()


@needs("way to replace a mapped file")
def test_a_map_whose_file_was_replaced_is_copied(workers, tmp_path):
    np.save(path := tmp_path / "a.npy", DATA)
    replaced = np.load(path, mmap_mode="r")
    path.unlink()
    np.save(path, DATA + 1)
    with devmem.share(replaced) as shared:
        assert workers.submit(np.sum, shared).result() == DATA.sum()


def test_the_standard_librarys_pool_gets_a_share_too():
    run("""
        import multiprocessing, numpy as np, devmem
        with devmem.share(np.arange(100)) as shared, multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(np.sum, [shared[10:]]) == 4905
    """)


@pytest.mark.parametrize("given", [np.array([None]), {"a": DATA}, "data.npy", np.ma.array([1], mask=True)])
def test_what_cannot_be_shared_is_refused(given):
    with pytest.raises(TypeError, match=r"Python objects|path|mask"):
        devmem.share(given)


@needs("/dev/shm")
def test_dockers_64_mb_is_a_clear_error():
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run(f"unshare -rm {mount}", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    code = """if True:
        import numpy as np, devmem
        try:
            devmem.share(np.ones(100 << 20, np.uint8)).__enter__()
        except devmem.OutOfMemoryError as error:
            print(error)
        with devmem.share(np.ones(50 << 20, np.uint8)) as shared:
            print(devmem.isolated(np.sum, shared))
    """
    command = ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$0" -c "$1"', sys.executable, code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "100.0 MiB" in result.stdout and "64.0 MiB" in result.stdout and "--shm-size" in result.stdout
    assert result.stdout.endswith(f"{50 * MiB}\n")


@needs("limit on a file's size")
def test_a_write_that_fails_half_way_is_the_same_error():
    run("""
        import resource, numpy as np, pytest, devmem
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(devmem.OutOfMemoryError), devmem.share(np.ones(1 << 20)):
            pass
    """)


def test_a_killed_owner_leaves_nothing():
    folder = tempfile.gettempdir() if WINDOWS else "/dev/shm"
    names, before = set(os.listdir(folder)), shm_used()
    code = "import os, numpy as np, devmem\nwith devmem.share(np.ones(1 << 24)): os.kill(os.getpid(), 9)"
    assert python("-c", code).returncode == (9 if WINDOWS else -9)
    new = set(os.listdir(folder)) - names  # Other programs use Windows' temporary folder too.
    assert not [name for name in new if ("devmem-share-" in name if WINDOWS else not name.startswith("sem."))]
    assert shm_used() - before < 4 * MiB

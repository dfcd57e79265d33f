"""Each check sees the libraries' own memory with no line added, also what was there before it."""

import io
import logging
import re

import numpy as np
import pytest

import devmem
from tests.run.test_run import UPLOAD
from tests.support import KiB, MiB, here, run

pytestmark = pytest.mark.usefixtures("backend")

BEFORE = "<before tracking began>"
CHECKS = {
    "report": lambda: devmem.report(file=io.StringIO()),
    "watch": lambda: devmem.watch([]),
    "no_leaks": lambda: devmem.no_leaks().__enter__(),
    "debug": lambda: devmem.debug().__exit__(),
    "sanitize": lambda: devmem.sanitize().__exit__(None, None, None),
    "why": devmem.why,
    "peak": devmem.peak,
}


@pytest.fixture
def new(rig):
    return lambda nbytes: rig.upload(np.zeros(nbytes, np.uint8))


def by_file():
    return {site.file: site.live_bytes for site in devmem.snapshot().sites}


@pytest.mark.exact_figures
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_turns_tracking_on_for_good_and_a_snapshot_does_not(new, name):
    older = new(3000)
    assert by_file() == {}
    with devmem.install():
        CHECKS[name]()
    newer = new(KiB)
    assert by_file()[BEFORE] == 3000 and devmem.snapshot().external_bytes == older.nbytes + newer.nbytes
    del older
    assert BEFORE not in by_file()


def test_an_older_array_counts_once_and_until_its_last_view_goes(new):
    with devmem.alloc(KiB) as ours, devmem.pinned(KiB):
        view, own_view = new(MiB)[512:1024], ours.array[:128]
        assert "slice" in devmem.why() and devmem.snapshot().external_bytes == MiB
        del view, own_view
        assert devmem.snapshot().external_bytes == 0


@pytest.mark.only("opencl")
def test_every_kind_of_older_opencl_memory_counts_unless_it_was_released():
    run("""
        import devmem, pyopencl as cl
        from pyopencl.characterize import has_coarse_grain_buffer_svm
        from tests.tracking.opencl.test_hooks import MAKERS
        queue = cl.CommandQueue(context := cl.create_some_context(False))
        makers = [each for name, each in MAKERS.items()
                  if "svm" not in name.lower() or has_coarse_grain_buffer_svm(queue.device)]
        kept, released = [[make(queue) for make in makers] for _ in range(2)]
        for each in released:
            each.release()
        twin, part = cl.Buffer.from_int_ptr(kept[0].int_ptr), cl.Buffer(queue.context, 1, 5000)[:128]
        whole = 128 if "Intel" in queue.device.platform.name else 5000  # It hides a parent that was released.
        def external(): return devmem.snapshot().external_bytes
        devmem.why()
        assert external() == 1024 * len(kept) + whole, external()
        del kept, each
        assert external() == 1024 + whole, external()
        del twin, part
        assert external() == 0
    """, env={"PYTHONWARNINGS": "error::RuntimeWarning"})  # fmt: skip


@pytest.mark.only("cuda")
def test_a_check_inside_using_allocator_sees_that_allocator_too():
    import cupy

    with cupy.cuda.using_allocator(None):
        older = cupy.empty(1000, "u1")
        with pytest.raises(devmem.LeakError, match=here(1)), devmem.no_leaks():
            newer = cupy.empty(24, "u1")
    assert devmem.snapshot().external_bytes == older.nbytes + newer.nbytes
    del older, newer
    assert devmem.snapshot().external_bytes == 0


@pytest.mark.only("cuda")
def test_neither_a_function_imported_by_name_nor_a_pools_own_method_hides_a_leak():
    run("""
        import cupy, devmem, pytest
        from cupy.cuda import MemoryPool, set_allocator
        devmem.debug()
        pool = MemoryPool()
        set_allocator(pool.malloc)
        with pytest.raises(devmem.LeakError, match="held by __main__.kept"), devmem.no_leaks():
            kept = cupy.empty(100)
        with pytest.raises(devmem.LeakError, match="straight from CuPy's pool"), devmem.no_leaks():
            pointer = pool.malloc(1024)
    """)


def test_no_leaks_and_max_growth_see_plain_arrays(new):
    kept = [new(KiB)]
    with devmem.no_leaks():
        new(KiB)
    with pytest.raises(devmem.LeakError, match=r"held by kept\[1\]"), devmem.no_leaks():
        kept.append(new(KiB))
    with pytest.raises(devmem.LeakError, match=r"grew by 3\.0 MiB"):
        for _ in devmem.watch(range(9), max_growth=2 * MiB):
            kept.append(new(MiB))


def test_debug_mode_logs_buffers_retained_memory_and_plain_arrays_by_line(rig, caplog):
    with caplog.at_level(logging.WARNING, "devmem"), devmem.debug():
        kept = [rig.upload(np.zeros(MiB, np.uint8)) for _ in range(3)]
        opened, line = devmem.alloc(2 * KiB), here()
        with devmem.alloc(KiB) as closed:
            kept.append(closed.data)
        devmem.release_all()
    plain, still_open, retained = [each.partition("\n")[0] for each in caplog.messages[:3]]
    assert re.match("3.0 MiB in 3 buffers .* still held at release_all", plain) and opened.closed
    assert (
        line in still_open and "still open" in still_open and "1.0 KiB" in retained and "retained" in retained
    )
    assert "test_by_default.py" in caplog.messages[0]


def test_the_debug_setting_tracks_from_the_import(backend):
    code = f"import devmem\n{UPLOAD[backend]}\nkept = new(1 << 20)"
    logged = run(code, env={"DEVMEM_DEBUG": "1"}).stderr
    assert re.match("1.0 MiB in 1 buffer allocated at <string>:2 .* at exit", logged), logged


def test_a_line_leads_with_one_total_and_names_the_line_that_changed_most(backend):
    lines = run(
        f"""{UPLOAD[backend].partition("new = ")[0]}
import devmem, functools, sys
new = {"cupy.empty" if backend == "cuda" else "functools.partial(cl.array.empty, q)"}
devmem.report(file=sys.stdout)
small = new(1 << 20, "u1")
large = new(40 << 20, "u1")
devmem.report("step 80", file=sys.stdout)
del large
devmem.report(file=sys.stdout)
""",
        env={"DEVMEM_SANITIZE": "0"},
    ).stdout.splitlines()
    assert [re.sub(", [^,]* untracked.*", "", each) for each in lines] == [
        "devmem: 0 B in use",
        "devmem [step 80]: 41.0 MiB in use (+41.0 MiB, from <string>:6), 41.0 MiB peak",
        "devmem: 1.0 MiB in use (-40.0 MiB, from <string>:6), 41.0 MiB peak"
        + ", 40.0 MiB cached" * (backend == "cuda"),
    ]

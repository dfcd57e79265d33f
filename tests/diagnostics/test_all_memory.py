"""The libraries' pools and untracked memory, from inside a program."""

import logging
import re
import warnings

import numpy as np
import pytest

import devmem
from tests.run.test_run import UPLOAD
from tests.support import KiB, MiB, here, run

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.only("cuda")
def test_cupys_pool_shows_without_install_and_nothing_counts_twice():
    import cupy

    kept = cupy.empty(4 * MiB, np.uint8)
    cupy.empty(20 * MiB, np.uint8)
    now = devmem.snapshot()
    assert (now.library_bytes, now.library_cached_bytes, now.external_bytes) == (4 * MiB, 20 * MiB, 0)
    assert "4.0 MiB in use in library pools, 20.0 MiB cached in library pools" in str(now)
    assert "CuPy's pool caches 20.0 MiB on cuda:0" in devmem.why()
    kept = [kept, cupy.empty(20 * MiB, np.uint8)]
    assert "24.0 MiB external" in str(devmem.snapshot()) and "in use in lib" not in str(devmem.snapshot())
    del kept


@pytest.mark.only("opencl")
def test_a_pyopencl_pool_shows_once_install_sees_it_and_goes_when_it_is_dropped():
    import pyopencl.tools

    with devmem.install():
        pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(devmem.context().queue))
        kept = pool.allocate(MiB)
        pool.allocate(4 * MiB)
        now = devmem.snapshot()
        assert (
            now.library_bytes == now.external_bytes == MiB and 4 * MiB <= now.library_cached_bytes < 5 * MiB
        )
        del pool, kept
        assert devmem.snapshot().library_cached_bytes == 0


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("keeps", "words"), [(True, "in use in the libraries' pools"), (False, "cache of the")]
)
def test_watch_names_the_growth_of_cupys_pool(keeps, words):
    import cupy

    kept = []
    with pytest.warns(devmem.LeakWarning, match=words):
        for step in devmem.watch(range(60)):
            kept += [cupy.get_default_memory_pool().malloc((step + 1) * 4 * KiB)] * keeps


@pytest.mark.only("opencl")
@pytest.mark.parametrize("is_numpys", [False, True])
def test_watch_names_the_growth_of_untracked_memory_but_not_of_numpys_arrays(is_numpys):
    devmem.context()
    kept = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in devmem.watch(range(100)):
            kept.append(np.ones(2 * MiB, np.uint8) if is_numpys else b"x" * (2 * MiB))
    assert ["untracked memory keeps growing" in str(each.message) for each in caught] == [True] * (
        not is_numpys
    )


def test_a_report_finds_a_small_leak_behind_a_helper_and_goes_to_a_logger(caplog):
    def new(nbytes):
        return devmem.alloc(nbytes)

    kept, logger = [], logging.getLogger("job")
    with devmem.scope(), caplog.at_level(logging.INFO, "job"):
        for step in range(60):
            temporaries = [new(MiB) for _ in range(step * 7 % 11)]
            kept.append(new(8))
            line = here(-1)
            devmem.report("100%", file=logger)
    assert temporaries and [each.levelname for each in (caplog.records[0], caplog.records[-1])] == [
        "INFO",
        "WARNING",
    ]
    assert (
        re.search(rf"called from \S*{line}", caplog.messages[-1]) and "+8 B per call" in caplog.messages[-1]
    )
    assert caplog.messages[-1].count("growing") == 1 and "devmem [100%]" in caplog.messages[0]


def test_ipython_shows_why_as_text_and_has_a_cell_magic(tmp_path):
    code = r"""
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell("%load_ext devmem\nimport devmem\nbefore = devmem.alloc(5)")
        cell("%%devmem\nkept = []\nfor _ in range(50):\n    kept.append(devmem.alloc(1024).array)")
        cell("%%devmem\ndevmem.alloc(1).close()")
        cell("devmem.why()")
    """
    leaking, healthy = run(code, env={"IPYTHONDIR": str(tmp_path)}).stdout.split("devmem: ")[1:]
    assert "kept growing" in leaking and "`kept`, a global" in leaking and "left open" not in leaking
    assert healthy.startswith("no leak found") and "\n  held by __main__.kept[0]" in healthy


def test_the_extension_starts_tracking_and_a_failed_cells_traceback_is_named(backend, tmp_path):
    code = rf"""
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell("%load_ext devmem\nimport devmem")
        cell({UPLOAD[backend]!r} + "\nolder = new(100)\nprint('seen', devmem.snapshot().external_bytes)")
        cell("def train():\n    big = new(8 << 20)\n    1 / 0")
        cell("%%devmem\ntrain()")
    """
    output = run(code, env={"IPYTHONDIR": str(tmp_path)}).stdout
    lead = output.partition("devmem: ")[2].split("\n")[1]
    assert "seen 100" in output and "8.0 MiB" in lead and "the traceback" in lead and "tb_next = None" in lead

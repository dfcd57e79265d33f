"""Chooses the devices for the run. A missing back end is an error, never a skip."""

import ctypes
import gc
import json
import os
import signal
import textwrap
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest

import devmem
from devmem._native import block_pool
from tests import standin
from tests.rigs import RIGS
from tests.support import ROOT, WINDOWS, GiB, MiB, python
from tests.untrack import forget_the_checks

_M_MMAP_THRESHOLD = -3

# They need large packages or a real GPU, and run only when they are named on the command line.
collect_ignore = ["backends/pytorch", "gpu", "libraries"]


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=list(RIGS), help="test only this back end")
    parser.addoption("--require-gpu", action="store_true", help="fail where CUDA would be the stand-in")
    parser.addoption("--sanitized", action="store_true", help="fail unless devmem has AddressSanitizer")
    parser.addoption("--guard-bytes", action="store_true", help="run with devmem's sanitizer on")
    parser.addoption("--soak", action="store_true", help="run the randomised tests for much longer")


def pytest_configure(config):
    if config.getoption("--sanitized") and b"__asan_init" not in Path(block_pool.__file__).read_bytes():
        raise pytest.UsageError(f"--sanitized: {block_pool.__file__} was built without AddressSanitizer")
    for name in [name for name in os.environ if name.startswith("DEVMEM_")]:
        del os.environ[name]
    if config.getoption("--guard-bytes"):
        os.environ["DEVMEM_SANITIZE"] = "1"
        devmem.sanitize()
        forget_the_checks()
    os.environ["POCL_DEVICES"] = "pthread pthread"
    if WINDOWS:
        # Under Wine, a child that uses OpenCL would otherwise start the desktop's process, which then holds
        # the child's output open for good.
        ctypes.WinDLL("user32").GetDesktopWindow()
        os.environ["PYTHONIOENCODING"] = "utf-8"  # As the tests read their programs' output.
    else:
        _prepare_posix()
    paths = [os.environ.get("PYTHONPATH"), str(Path(devmem.__file__).parent.parent), str(ROOT)]
    if find_spec("cupy"):  # A run with --backend=opencl does without it.
        standin.load_unless_gpu()
    if standin.loaded():
        if config.getoption("--require-gpu"):
            raise pytest.UsageError("--require-gpu: the NVIDIA driver lists no device")
        paths.append(str(Path(standin.__file__).parent / "site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _prepare_posix():
    # Under nohup or `&` these signals are ignored, and the programs that tests start would ignore them too.
    # A handler that does nothing has the same effect here, but child processes do not inherit it.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Large frees go straight back to the system, so that RSS measures PoCL's memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 131072)


def pytest_report_header():
    if not find_spec("cupy"):
        return "devmem: no CuPy"
    return f"devmem: CUDA on {'the stand-in' if standin.loaded() else 'a real GPU'}"


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests of a back end that was not chosen, so that they do not count as skipped."""
    chosen = set(config.getoption("--backend") or RIGS)

    def can_run(item):
        if item.get_closest_marker("both_backends"):
            return chosen == set(RIGS)
        return not (only := item.get_closest_marker("only")) or chosen & set(only.args)

    items[:] = filter(can_run, items)


def pytest_collection_finish():
    # Hides the test modules and all that they import from the collector, or each collection would walk them.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.config.getoption("--guard-bytes") and item.get_closest_marker("exact_figures"):
        pytest.skip("guard bytes and the quarantine change its figures")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        chosen = metafunc.config.getoption("--backend") or list(RIGS)
        metafunc.parametrize("backend", [n for n in chosen if not only or n in only.args], indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Each back end's name in turn, as the default device of this process and its children."""
    monkeypatch.setenv("DEVMEM_DEVICE", request.param)
    devmem.release_all()
    yield request.param
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        devmem.release_all()
        gc.collect()  # Or this test's garbage could be freed in the middle of the next one's figures.
    forget_the_checks()


@pytest.fixture
def rig(backend):
    """The back end's own ways to make queues, hold them, write and measure."""
    made = RIGS[backend]()
    yield made
    made.close()


@pytest.fixture
def small_card(backend):
    """The stand-in's card has 256 MiB left."""
    devmem.context()
    standin.set_capacity(standin.counters().used[0] + 256 * MiB)
    yield
    standin.set_capacity(8 * GiB)


@pytest.fixture
def soak(request):
    """Whether randomised tests should run long."""
    return request.config.getoption("--soak")


@pytest.fixture
def launch(tmp_path):
    """Runs a program under `devmem run`."""

    def launch(code, *flags, arguments=(), **options):
        (tmp_path / "job.py").write_text(textwrap.dedent(code), "utf-8")
        return python("-m", "devmem", "run", *flags, "job.py", *arguments, cwd=tmp_path, **options)

    return launch


@pytest.fixture
def examine(launch, tmp_path):
    """Runs a program, and gives its exit code, the lines of its report, and the "run" of its JSON."""

    def examine(code, flags=(), **options):
        result = launch(code, "--fail-on-leak", "--json", "out.json", *flags, **options)
        text = result.stderr[result.stderr.rindex("\ndevmem: ") + 1 :]
        assert "of its samples" not in text and "Exception ignored" not in result.stderr, result.stderr
        return result.returncode, text.splitlines(), json.loads((tmp_path / "out.json").read_text())["run"]

    return examine

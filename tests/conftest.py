"""Chooses the devices for the run. A missing back end is an error, never a skip."""

import ctypes
import gc
import os
import warnings
from pathlib import Path

import pytest

import devmem
from devmem._core.gate import COMPILED
from tests import standin
from tests.rigs import RIGS
from tests.support import ROOT

CORE = "compiled" if COMPILED else "interpreted"
_M_MMAP_THRESHOLD = -3


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=list(RIGS), help="test only this back end")
    parser.addoption("--require-gpu", action="store_true", help="fail where CUDA would be the stand-in")
    parser.addoption("--core", choices=["compiled", "interpreted"], help="fail if devmem's core is the other")
    parser.addoption("--soak", action="store_true", help="run the randomised tests for much longer")


def pytest_configure(config):
    if config.getoption("--core") not in (None, CORE):
        raise pytest.UsageError(f"--core: the devmem in {Path(devmem.__file__).parent} is {CORE}")
    for name in [name for name in os.environ if name.startswith("DEVMEM_")]:
        del os.environ[name]
    os.environ["POCL_DEVICES"] = "pthread pthread"
    # Large frees go straight back to the system, so that RSS measures PoCL's memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 131072)
    paths = [os.environ.get("PYTHONPATH"), str(Path(devmem.__file__).parent.parent), str(ROOT)]
    standin.load_unless_gpu()
    if standin.loaded():
        if config.getoption("--require-gpu"):
            raise pytest.UsageError("--require-gpu: the NVIDIA driver lists no device")
        paths.append(str(Path(standin.__file__).parent / "site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_report_header():
    cuda = "the stand-in" if standin.loaded() else "a real GPU"
    return f"devmem: {CORE}, CUDA on {cuda}"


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
        if devmem.snapshot().reserved_bytes:
            gc.collect()


@pytest.fixture
def rig(backend):
    """The back end's own ways to make queues, hold them, write and measure."""
    made = RIGS[backend]()
    yield made
    made.close()


@pytest.fixture
def soak(request):
    """Whether randomised tests should run long."""
    return request.config.getoption("--soak")

import subprocess
from pathlib import Path

import pytest

from tests import standin
from tests.marks import needs
from tests.support import ROOT, python


def preload(folder):
    """The environment that puts opencl_faults.c in front of the driver."""
    from tests.backends.opencl import client

    library, source = folder / "faults.so", Path(__file__).with_name("opencl_faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "OPENCL_LOADER": str(client.pyopencls_loader())}


@needs("LD_PRELOAD")
def test_any_driver_call_may_fail_without_a_leak_and_the_next_call_works(backend, tmp_path):
    env = {}
    if backend == "opencl":
        env = preload(tmp_path)
    elif not standin.loaded():
        pytest.skip("faults are injected through the stand-in")
    result = python("-P", "-m", "tests.stress.fault_sweep", backend, env=env, cwd=ROOT, timeout=280)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    assert int(result.stdout.split()[-1]) > 100

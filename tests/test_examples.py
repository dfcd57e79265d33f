"""Each example checks itself against NumPy. These run them, and read what they print."""

import pytest

from tests import standin
from tests.support import ROOT, python

EXPECTED = {
    "quickstart": [
        "After the block, 0 bytes are in use",
        "buffer 'forgotten' allocated at quickstart.py:34 in <module> was never closed",
        "[step 3]: 16.0 MiB in use (+4.0 MiB, from quickstart.py:39)",
    ],
    "reduce": ["with 0 bytes left"],
    "wave": ["5 checkpoints", "0 bytes still live"],
    "adjoint_wave": ["9.2 MiB spilled", "160 snapshots", "a peak of 1024 KiB"],
    "large_stencil": ["16 MiB with a peak of 512 KiB"],
    "image_pipeline": ["12 images, 5 plans built, 5 closed", "0 bytes still live"],
    "records": ["devmem: the 16.0 KiB buffer 'third layer' allocated at records.py:", "1 leaked"],
    "many_sources": ["225 sources, 1 context"],
}
EXACT_FIGURES = {
    ("many_sources", "cuda"): "driver allocations: 1\n",
    ("many_sources", "opencl"): "driver allocations: 3\n",
}
NEEDS_KERNELS = {"off_by_one": "4 bytes were written past the end of the float32 (1000,) buffer"}
OPENCL_ONLY = {"conjugate_gradient"}
NAMES = sorted({path.stem for path in (ROOT / "examples").glob("*.py")} - {"portable"})
# The stand-in counts kernels and does not run them, so there -O turns the checks against NumPy off.
ON_STANDIN = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
from tests import standin
print(standin.counters())
"""


@pytest.mark.xdist_group("shm")
@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(backend, name, request):
    if backend == "cuda" and name in OPENCL_ONLY:
        pytest.skip("it is a port of a PyOpenCL program")
    counts_only = backend == "cuda" and standin.loaded() and name in EXPECTED
    result = python(*["-O", "-c", ON_STANDIN] * counts_only, f"{name}.py", cwd=ROOT / "examples")
    output = result.stdout + result.stderr
    assert result.returncode == 0 and result.stdout, output
    assert all(words in output for words in EXPECTED.get(name, ())) and "launches=0" not in output, output
    assert request.config.getoption("--guard-bytes") or EXACT_FIGURES.get((name, backend), "") in output, (
        output
    )
    assert (backend == "cuda" and standin.loaded()) or NEEDS_KERNELS.get(name, "") in output, output

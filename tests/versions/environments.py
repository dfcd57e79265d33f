"""What each environment installs, and which tests it runs."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field

from tests import conda
from tests.suites import CONTRACT
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TOOLS = ["pytest", "pytest-timeout", "anyio", "attrs", "hypothesis", "ipython", "trio"]
# The stand-in needs NVIDIA's headers, and CuPy needs them and NVRTC to compile kernels.
CUDA_12 = [f"nvidia-cuda-{part}-cu12==12.1.*" for part in ("runtime", "nvcc", "nvrtc")]
CUDA_13 = [f"nvidia-cuda-{part}==13.0.*" for part in ("runtime", "crt", "nvrtc", "cccl")]

CUDA_TESTS = ["--backend=cuda", "tests/standin", *CONTRACT, "tests/backends/cuda", "tests/tracking/cuda"]


def requirements(*extras):
    optional = PROJECT["optional-dependencies"]
    return [*PROJECT["dependencies"], *[each for extra in extras for each in optional[extra]]]


def lowest(requirements):
    """Each lower bound made exact, so that what is tested cannot drift from what pyproject.toml claims."""
    return [re.sub(r">=([\d.]+)$", r"==\1", each) for each in requirements]


@dataclass
class Environment:
    """A virtual environment under build/. It uses devmem from the working tree, as compiled in place."""

    name: str
    packages: list[str]
    runs: dict[str, list[str]]  # The arguments of each pytest process, by title.
    variables: dict[str, str] = field(default_factory=dict)  # They may use {prefix} and {site_packages}.
    after_install: Callable[["Environment"], None] | None = None
    python_version: str | None = None  # Another Python than this one comes from conda-forge.

    def __post_init__(self):
        self.prefix = ROOT / "build" / "versions" / self.name
        self.python = self.prefix / "bin" / "python"
        self.folder, self.pytest = ROOT, [self.python, "-m", "pytest"]

    @property
    def site_packages(self):
        return next(self.prefix.glob("lib/python*/site-packages"))

    def set_up(self):
        """Make the environment, unless it has been made for this Python and these packages."""
        stamp = self.prefix / "made-for.txt"
        wanted = "\n".join([self.python_version or sys.version, *self.packages, *TOOLS])
        is_new = not stamp.exists() or stamp.read_text() != wanted
        if is_new:
            subprocess.run([self._base_python(), "-m", "venv", "--clear", self.prefix], check=True)
            subprocess.run([self.python, "-m", "pip", "install", "-q", *self.packages, *TOOLS], check=True)
        if self.python_version:  # Each Python's compiled modules have names of their own.
            subprocess.run([self.python, "-m", "pip", "install", "-q", "--no-deps", "-e", ROOT], check=True)
        if is_new and self.after_install:
            self.after_install(self)
        stamp.write_text(wanted)

    def _base_python(self):
        if not self.python_version:
            return sys.executable
        home, version = self.prefix.with_name(f"{self.name}-base"), self.python_version.removesuffix("t")
        shutil.rmtree(home, ignore_errors=True)
        conda.create(home, f"python={version}", *["python-freethreading"] * (version != self.python_version))
        return home / "bin" / "python"

    def environ(self):
        places = {"prefix": self.prefix, "site_packages": self.site_packages}
        return os.environ | {name: value.format_map(places) for name, value in self.variables.items()}


def ensure_pocl_works(environment):
    command = [environment.python, ROOT / "tools" / "ensure_opencl.py"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


OLDEST = Environment(
    "oldest",
    [*lowest(requirements("pocl", "cuda12")), *CUDA_12, "h5py"],
    {
        "both back ends": [
            *("tests/standin", "tests/native", "tests/core", "tests/ownership", "tests/backends"),
            *("tests/tracking", "tests/diagnostics", "tests/run", "tests/cli", "tests/workloads/batches"),
            *("tests/test_examples.py", "--ignore=tests/run/show", "-k", "not dask and not pyclesperanto"),
        ]
    },
    # CuPy 13 does not look in NVIDIA's wheels by itself.
    {
        "CUDA_PATH": "{site_packages}/nvidia/cuda_runtime",
        "LD_LIBRARY_PATH": "{site_packages}/nvidia/cuda_nvrtc/lib",
    },
    ensure_pocl_works,
)
OLDEST_FOR_CUDA_13 = Environment(
    "cuda13",
    [*lowest(PROJECT["optional-dependencies"]["cuda13"]), *requirements(), *CUDA_13],
    {"CUDA": CUDA_TESTS},
    {"CUDA_PATH": "{site_packages}/nvidia/cu13", "LD_LIBRARY_PATH": "{site_packages}/nvidia/cu13/lib"},
)
PYTORCH = Environment(
    "pytorch",
    # With the tools that build devmem, so that `make test-gpu` can be rehearsed here.
    [
        *requirements(),
        "torch==2.14.1",
        "cupy-cuda13x==14.2.0",
        "nvidia-ml-py",
        *CUDA_13,
        "cython",
        "setuptools",
    ],
    # Apart, because devmem reports and trims PyTorch's memory in any process that has started it.
    {"CUDA": CUDA_TESTS, "PyTorch": ["--backend=cuda", "tests/backends/pytorch"]},
)


def newest(python_version, arguments, *packages, **variables):
    """Another Python, with the newest libraries."""
    cuda = ["cupy-cuda12x==14.3.0", *[each.partition("==")[0] for each in CUDA_12], "nvidia-ml-py"]
    return Environment(
        f"python{python_version}",
        [*requirements("pocl", "dask"), *cuda, "pytest-xdist", *packages],
        {"both back ends": ["-n2", "--dist=loadgroup", *arguments]},
        variables,
        ensure_pocl_works,
        python_version,
    )


_ALL_BUT_MYPYS = ["--ignore=tests/test_typing.py", "--ignore=tests/test_structure.py"]
NEWEST = [
    newest("3.14", _ALL_BUT_MYPYS, "h5py", "pyclesperanto"),
    newest("3.15", [*_ALL_BUT_MYPYS, "-k", "not h5py and not pyclesperanto"]),  # They have no wheel for it.
    newest(
        "3.14t",
        [*CONTRACT, "tests/native", "tests/stress/test_chaos.py", "tests/run/test_faults.py"],
        PYTHONWARNINGS="ignore:The global interpreter lock",
    ),
]

ENVIRONMENTS = [OLDEST, OLDEST_FOR_CUDA_13, PYTORCH, *NEWEST]

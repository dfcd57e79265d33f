"""Builds for Windows on this machine, with MinGW."""

import os
import subprocess
import sys

from tests.support import ROOT

from .wine import PYTHON

_COMPILER = "x86_64-w64-mingw32-g++-posix"
_VERSION = PYTHON.replace(".", "")
_SETTINGS = """\
[build]
build_base = {folder}
[build_ext]
libraries = python{version}
"""


def cross_build(folder, python_home):
    """Return the wheel. Only the modules that have changed since the last call are compiled again."""
    folder.mkdir(exist_ok=True)
    for stale in [*folder.glob("*.whl"), *folder.glob("lib.*/**/*.py")]:
        stale.unlink()
    (folder / "setup.cfg").write_text(_SETTINGS.format(folder=folder, version=_VERSION))
    variables = {
        "DIST_EXTRA_CONFIG": str(folder / "setup.cfg"),
        "_PYTHON_HOST_PLATFORM": "win-amd64",
        "SETUPTOOLS_EXT_SUFFIX": f".cp{_VERSION}-win_amd64.pyd",
        "CC": _COMPILER,
        "CXX": _COMPILER,
        # Microsoft's compiler has none of GCC's extensions to C++17, so here they are errors.
        "CXXFLAGS": f"-O2 -pedantic-errors -DNDEBUG -DMS_WIN64= -I{python_home / 'include'}",
        "LDCXXSHARED": f"{_COMPILER} -shared -static -s -L{python_home / 'libs'}",
    }
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", folder]
    subprocess.run([*build, ROOT], env=os.environ | variables, check=True)
    # setuptools names the wheel after the Python that ran it.
    tags = [f"--{kind}-tag=cp{_VERSION}" for kind in ("python", "abi")]
    retag = [sys.executable, "-m", "wheel", "tags", "--remove", *tags, *folder.glob("*.whl")]
    return folder / subprocess.check_output(retag, text=True).strip()


def build_client(path, loader):
    """The C library that tests call, as there is no compiler under Wine."""
    source = ROOT / "tests/backends/opencl/client.c"
    command = [_COMPILER, "-shared", "-static", "-O2", "-o", path, "-xc", source, "-xnone", loader]
    subprocess.run(command, check=True)

"""Sets up Wine, builds and installs Windows' wheel, and runs the tests. Arguments go to pytest."""

import shutil
import sys

from tests import debian
from tests.support import ROOT
from tests.versions.environments import TOOLS, requirements
from tests.versions.running import run, versions

from .building import build_client, cross_build
from .wine import PYTHON, WINE, Wine, download

# pip reads a requirement's conditions for the system that it runs on, so it would leave these out.
_ONLY_ON_WINDOWS = ["cffi", "colorama", "tzdata"]
_MYPY = "mypy<1.19"  # Later ones do not load under Wine 8.
_PACKAGES = [*requirements("opencl", "dask"), *TOOLS, _MYPY, "h5py", "pyclesperanto", "pytest-xdist"]
# Python runs this at start-up. Wine 8 lacks CopyFile2, which shutil does without. And Dask waits for the
# clock to stand still, as Windows' does for 1/64 s at a time and Wine's never does.
_AROUND_WINES_GAPS = """\
import _winapi; vars(_winapi).pop("CopyFile2", None)
import time; time.time = lambda now=time.time: now() * 64 // 1 / 64
"""
# The stand-in for CUDA is for Linux, and this Python is not free-threaded.
_LEFT_OUT = ["standin", "backends/cuda", "tracking/cuda", "native/test_gil.py"]


class Windows:
    """A virtual environment under Wine. It uses devmem as installed from the wheel."""

    def __init__(self):
        self.prefix = ROOT / "build" / "windows"
        self.wine = Wine(self.prefix / "wine")
        self.environ = self.wine.environ
        self.site_packages = self.wine.drive / "venv" / "Lib" / "site-packages"
        self._python = r"C:\venv\Scripts\python.exe"
        # Neither the working folder nor the front of the path may offer the clone's own devmem.
        self.folder = self.prefix
        self.pytest = [*WINE, self._python, "-m", "pytest", "--import-mode=append", "--backend=opencl"]
        self.pytest += ["-n2", "--dist=loadgroup", *[f"--ignore={ROOT}/tests/{each}" for each in _LEFT_OUT]]

    def set_up(self):
        stamp, wanted = self.prefix / "made-for.txt", "\n".join([PYTHON, *_PACKAGES])
        if stamp.exists() and stamp.read_text() == wanted:
            self.wine.start()
        else:
            shutil.rmtree(self.prefix, ignore_errors=True)
            self.wine.start()
            self.wine.set_up()
            self.wine.run(r"C:\Python\python.exe", "-m", "venv", r"C:\venv")
            download(self.prefix / "packages", *_PACKAGES, *_ONLY_ON_WINDOWS)
            self._install("--find-links", self.prefix / "packages", *_PACKAGES)
            shutil.rmtree(self.prefix / "packages")
            stamp.write_text(wanted)
        (self.site_packages / "wine.pth").write_text(_AROUND_WINES_GAPS)
        wheel = cross_build(self.prefix / "wheel", self.wine.python_home)
        self._install("--force-reinstall", "--no-deps", wheel)
        build_client(self.prefix / "client.dll", self.wine.drive / "Intel" / "OpenCL.dll")

    def _install(self, *arguments):
        self.wine.run(self._python, "-m", "pip", "--isolated", "install", "-q", "--no-index", *arguments)


def main(arguments):
    debian.install("wine", "wine64", "g++-mingw-w64-x86-64-posix")
    windows = Windows()
    try:
        windows.set_up()
        has_paths = any((ROOT / each.partition("::")[0]).exists() for each in arguments)
        arguments = [f"{ROOT}/{each}" if each.startswith("tests") else each for each in arguments]
        passed, outcome = run(windows, arguments if has_paths else [f"{ROOT}/tests", *arguments])
    finally:
        windows.wine.stop()
    print(f"\nPython {PYTHON} under Wine: {versions(windows)}\n  {outcome}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

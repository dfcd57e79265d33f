"""Builds and loads client.c."""

import ctypes
import subprocess
from pathlib import Path

import psutil
import pyopencl as cl

FUNCTIONS = {
    "make": 2,
    "keep": 1,
    "drop": 1,
    "fill": 5,
    "first_byte": 2,
    "churn": 2,
    "locked": 0,
    "make_in_a_thread": 1,
}


def pyopencls_loader():
    loaded = [each.path for each in psutil.Process().memory_maps() if "libOpenCL" in each.path]
    return Path(min(loaded, key=lambda path: not path.startswith(str(Path(cl.__file__).parent))))


def build(path, *flags):
    source = Path(__file__).with_name("client.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", path, source, *flags], check=True)
    return path


def load(path, kind=ctypes.CDLL):
    """`ctypes.CDLL` releases the GIL during a call, and `ctypes.PyDLL` keeps it."""
    library = kind(str(path))
    for name, count in FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ctypes.c_ssize_t] * count, ctypes.c_ssize_t
    return library

"""Builds and loads client.c."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import psutil
import pyopencl as cl

from tests.support import ROOT, WINDOWS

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
    name = "\\opencl.dll" if WINDOWS else "/libopencl"
    loaded = [each.path for each in psutil.Process().memory_maps() if name in each.path.lower()]
    return Path(min(loaded, key=lambda path: not path.startswith(str(Path(cl.__file__).parent))))


def build(path, *flags):
    source = Path(__file__).with_name("client.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", path, source, *flags], check=True)
    return path


def build_linked(folder, name, *flags):
    """A library that is linked against PyOpenCL's loader."""
    if WINDOWS:  # `make test-windows` has built it.
        return Path(shutil.copy(ROOT / "build/windows/client.dll", folder / f"{name}.dll"))
    loader = pyopencls_loader()
    return build(folder / f"{name}.so", *flags, loader, f"-Wl,-rpath,{loader.parent}")


def load(path, kind=ctypes.CDLL):
    """`ctypes.CDLL` releases the GIL during a call, and `ctypes.PyDLL` keeps it."""
    library = kind(str(path))
    for name, count in FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ctypes.c_ssize_t] * count, ctypes.c_ssize_t
    return library


def unseen(name, result, count):
    """One of OpenCL's functions, found as C code would: by the system's own lookup, and not by ctypes'."""
    find = ctypes.WinDLL("kernel32").GetProcAddress if WINDOWS else ctypes.CDLL(None).dlsym
    find.argtypes, find.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p
    address = find(ctypes.CDLL(str(pyopencls_loader()))._handle, name.encode())
    return ctypes.CFUNCTYPE(result, *[ctypes.c_size_t] * count)(address)

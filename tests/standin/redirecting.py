"""Sends CuPy's runtime calls to the stand-in, before CuPy is imported.

PyTorch needs none of this. It links the runtime dynamically, and so finds the stand-in's functions first.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path

_SYMBOL_TABLE, _FUNCTION = 2, 2  # ELF's SHT_SYMTAB and STT_FUNC.
_JUMP_TO_NEXT_WORD = bytes.fromhex("ff2500000000")  # x86-64's `jmp [rip]`.

_replaced_capsules: list[object] = []  # Their replacements point into them for their names.


def redirect_cupy(library: ctypes.CDLL) -> None:
    """CuPy calls the runtime through cuda.bindings from 14.3 on. Before, one module has its own copy."""
    (package,) = PathFinder.find_spec("cupy_backends").submodule_search_locations
    module = Path(package, "cuda", "api", f"runtime{EXTENSION_SUFFIXES[0]}")
    functions = _functions_in(module)
    if "cudaMalloc" in functions:
        _redirect_static_runtime(library, module, functions)
    else:
        _redirect_bindings(library)


def _redirect_bindings(library: ctypes.CDLL) -> None:
    """Swap the C functions that cuda.bindings exports, which CuPy reads once, when it is imported."""
    from cuda.bindings import cydriver, cyruntime

    pointer = ctypes.c_void_p
    get_name = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, pointer)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    for exports in (cyruntime.__pyx_capi__, cydriver.__pyx_capi__):
        for name, capsule in list(exports.items()):
            # NVIDIA's headers rename some functions to their second version.
            function = getattr(library, name, None) or getattr(library, f"{name}_v2", None)
            if function is not None:
                _replaced_capsules.append(capsule)
                exports[name] = new_capsule(ctypes.cast(function, pointer), get_name(capsule), None)


def _redirect_static_runtime(library: ctypes.CDLL, module: Path, functions: dict[str, range]) -> None:
    """Overwrite the start of each runtime function in the loaded module with a jump to the stand-in's."""
    if platform.machine() != "x86_64":
        raise RuntimeError("the CUDA stand-in needs CuPy 14.3 or later, except on x86-64")
    base = _address(ctypes.CDLL(str(module)).PyInit_runtime) - functions["PyInit_runtime"].start
    for name, extent in functions.items():
        if name.startswith("cuda") and hasattr(library, name):
            jump = _JUMP_TO_NEXT_WORD + struct.pack("<Q", _address(getattr(library, name)))
            assert len(jump) <= len(extent), f"{name} is too short to hold a jump"
            _write_code(base + extent.start, jump)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value


def _write_code(address: int, code: bytes) -> None:
    """The pages are the process's private copy, so the file stays as it is."""
    start = address - address % mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(address + len(code) - start)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ctypes.memmove(address, code, len(code))
    protect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)


def _functions_in(path: Path) -> dict[str, range]:
    """Where each function that a 64-bit ELF library defines lies, also if the library does not export it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
        table_start, entry_size, count = struct.unpack_from("<40xQ10xHH", elf)
        # Of each section: its type, offset and size, and the number of the section with its names.
        sections = [struct.unpack_from("<4xI16xQQI", elf, table_start + n * entry_size) for n in range(count)]
        found = {}
        for kind, offset, size, link in sections:
            if kind == _SYMBOL_TABLE:
                names = sections[link][1]
                for name, info, start, length in struct.iter_unpack("<IB3xQQ", elf[offset : offset + size]):
                    if info & 0xF == _FUNCTION and length:
                        text = elf[names + name : elf.find(b"\0", names + name)]
                        found[text.decode()] = range(start, start + length)
        return found

"""Compiles the stand-in for the CUDA version of the installed CuPy."""

from __future__ import annotations

import hashlib
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parents[1] / "build" / "standin"

_FLAGS = (
    *("-O2", "-Wall", "-shared", "-fPIC", "-pthread"),
    # Keeps calls between the sources from binding to a real CUDA library in the process.
    "-Wl,-Bsymbolic",
    # Asked for a library by name, the dynamic loader first looks for a loaded one with that soname.
    "-Wl,-soname,libcuda.so.1",
    f"-Wl,--version-script={SOURCES / 'exports.map'}",
)

# Structures and signatures differ between CUDA 12 and 13. Each entry is a package and a folder in it.
_CUDA_12_HEADERS = {
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
    "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/include",
}
_CUDA_13_HEADERS = {"nvidia-cuda-runtime": "nvidia/cu13/include", "nvidia-cuda-crt": "nvidia/cu13/include"}


def build() -> Path:
    """The path of the library, which is compiled unless these sources and headers have been before."""
    headers = _CUDA_13_HEADERS if any(metadata.distributions(name="cupy-cuda13x")) else _CUDA_12_HEADERS
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".c", ".h", ".map"))
    digest = hashlib.sha256(" ".join([*_FLAGS, *headers]).encode())
    for source in sources:
        digest.update(source.read_bytes())
    target = BUILD / f"standin-{digest.hexdigest()[:16]}.so"
    if target.exists():
        return target

    includes = [f"-I{metadata.distribution(name).locate_file(folder)}" for name, folder in headers.items()]
    units = [source for source in sources if source.suffix == ".c"]
    BUILD.mkdir(parents=True, exist_ok=True)
    # Several processes may build at once, and none may load a half-written file.
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        output = Path(scratch, target.name)
        subprocess.run(["cc", *_FLAGS, *includes, *units, "-o", output], check=True)
        output.replace(target)
    return target

"""Makes sure that the running virtual environment has an OpenCL device that can build kernels.

PoCL's wheel is built on LLVM 14, which compiles for no CPU newer than itself, such as AMD's Zen 5.
There, this replaces the wheel with conda-forge's PoCL, installed inside the environment.
"""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

PROBE = """
import devmem, pyopencl
pyopencl.Program(devmem.context("opencl").handle, "kernel void probe() {}").build()
"""


def probe() -> str:
    """What goes wrong when a kernel is built, or nothing."""
    result = subprocess.run([sys.executable, "-P", "-c", PROBE], capture_output=True, text=True, check=False)
    return (result.stderr or "the driver crashed") if result.returncode else ""


def install_conda_pocl(conda: str) -> None:
    prefix = Path(sys.prefix, "pocl").resolve()
    command = [conda, "create", "-q", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
    subprocess.run([*command, "pocl-cpu"], check=True, stdout=subprocess.DEVNULL)
    # PyOpenCL's loader reads driver files from this folder, which is how it finds the wheel's PoCL too.
    spec = importlib.util.find_spec("pyopencl")
    assert spec is not None and spec.origin is not None
    shutil.copy(prefix / "etc/OpenCL/vendors/pocl.icd", Path(spec.origin).parent / ".libs/pocl.icd")


def main() -> None:
    problem = probe()
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if "unknown target CPU" in problem and conda and sys.prefix != sys.base_prefix:
        print("PoCL's wheel cannot compile for this CPU. Installing conda-forge's PoCL in its place.")
        install_conda_pocl(conda)
        problem = probe()
    if problem:
        sys.exit(
            f"{problem[-1000:]}\nOpenCL cannot build a kernel here. Install a driver for your GPU, "
            "or put micromamba or conda on PATH and run this again to get a newer PoCL."
        )


if __name__ == "__main__":
    main()

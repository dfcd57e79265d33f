"""Compiles the .pyx modules."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, PlatformError

DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "binding": True,
    "boundscheck": False,
    "unraisable_tracebacks": False,  # Python's own hook prints them.
    "wraparound": False,
}
SHARED_HEADERS = [Path("devmem/_native"), Path("devmem/_system")]
NO_COMPILER = """\
devmem's core is compiled, and this machine has no working C++17 compiler with Python's headers ({error}).
Install them, or install a wheel that `make wheel` built on another machine:
  Debian, Ubuntu:  apt install g++ python3-dev
  Fedora, RHEL:    dnf install gcc-c++ python3-devel
  macOS:           xcode-select --install
  Windows:         Visual Studio's Build Tools, with "Desktop development with C++"
"""


class BuildCore(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self):
        flags = ["/std:c++17"] if self.compiler.compiler_type == "msvc" else ["-std=c++17"]
        if self.plat_name.startswith("linux"):
            flags += ["-fno-plt", "-fvisibility=hidden"]  # An allocation is many short calls.
            flags += [] if self.debug else ["-g0"]
        self.check_compiler(flags)
        in_cpp = cythonize(self.extensions, build_dir="build/cpp", compiler_directives=DIRECTIVES, quiet=True)
        for module, translated in zip(self.extensions, in_cpp, strict=True):
            module.sources, module.extra_compile_args = translated.sources, flags
        super().build_extensions()

    def check_compiler(self, flags):
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#include <Python.h>\n#include <optional>\nstd::optional<int> probe;\n")
        try:
            self.compiler.compile([str(probe)], output_dir=self.build_temp, extra_postargs=flags)
        except (CCompilerError, PlatformError, OSError) as error:
            raise PlatformError(NO_COMPILER.format(error=error)) from None


def extension(source):
    folders = [*SHARED_HEADERS, source.parent]
    return Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        language="c++",
        include_dirs=[each.as_posix() for each in folders],
        depends=sorted({header.as_posix() for each in folders for header in each.rglob("*.h")}),
    )


setup(
    ext_modules=[extension(source) for source in sorted(Path("devmem").rglob("*.pyx"))],
    cmdclass={"build_ext": BuildCore},
)

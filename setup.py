"""Compiles the modules that have a .pxd file beside them. With no compiler, they run as Python."""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # Annotations are for mypy. The C types are in the .pxd files.
    "auto_pickle": False,
    "binding": False,
    "boundscheck": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}
DECLARATIONS = sorted(Path("devmem").rglob("*.pxd"))


class BuildAllOrNothing(build_ext):
    """The compiled modules call each other in C, so a mix of compiled and plain ones cannot work."""

    def run(self):
        in_c = cythonize(self.extensions, build_dir="build/c", compiler_directives=DIRECTIVES, quiet=True)
        for module, translated in zip(self.extensions, in_c, strict=True):
            module.sources = translated.sources
        self.parallel = os.cpu_count()
        inplace = self.inplace
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            self.warn(f"devmem will run interpreted, as its C modules could not be built: {error}")
            for self.inplace in (False, inplace):
                for module in self.extensions:
                    Path(self.get_ext_fullpath(module.name)).unlink(missing_ok=True)
            self.extensions = []

    def build_extension(self, module):
        if sys.platform == "linux":  # The path is many short calls into libpython.
            module.extra_compile_args = ["-fno-plt", "-g0"]
        super().build_extension(module)


setup(
    ext_modules=[
        Extension(".".join(pxd.with_suffix("").parts), [pxd.with_suffix(".py").as_posix()])
        for pxd in DECLARATIONS
        if pxd.stem != "capi"
    ],
    cmdclass={"build_ext": BuildAllOrNothing},
)

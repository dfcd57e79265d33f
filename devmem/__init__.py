"""Device memory that is returned at a known line, over CuPy and PyOpenCL."""

import atexit as _atexit
import os as _os
import sys as _sys

import lazy_loader as _lazy_loader

# A free-threaded Python turns its GIL on to load the compiled core, unless it has been told not to.
if getattr(_sys.flags, "gil", None) == 0:
    raise ImportError(
        "devmem needs the GIL, and this Python was started with PYTHON_GIL=0 or -X gil=0. "
        "Start it without that, or with PYTHON_GIL=1."
    )

# Each name of __init__.pyi loads on first use. A program that only allocates then starts quickly, and
# `devmem run` can be in place before a script has imported NumPy.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def load_ipython_extension(shell: object) -> None:
    """For ``%load_ext devmem``."""
    from ._ipython import register

    register(shell)


@_atexit.register
def _load_for_destructors() -> None:
    """A ``__del__`` may call these while the interpreter shuts down, when nothing can be imported."""
    # Loading them would make Python forget a Ctrl-C, and exit with 1 and not by the signal.
    was_interrupted = isinstance(getattr(_sys, "last_value", None), KeyboardInterrupt)
    if not was_interrupted and any(name in globals() for name in __all__):
        for name in ("close", "release_all", "report", "snapshot", "trim"):
            __getattr__(name)


# These two settings must see what the program allocates before its first call of devmem's.
# `devmem run` starts tracking by itself, once the program has loaded a GPU library.
if {"DEVMEM_DEBUG", "DEVMEM_SANITIZE"} & _os.environ.keys() and "DEVMEM_RUN_FOLDER" not in _os.environ:
    from ._diagnostics.modes import follow_settings as _follow_settings

    _follow_settings()

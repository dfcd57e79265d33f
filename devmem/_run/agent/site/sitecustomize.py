"""Python runs this at start-up, because `devmem run` puts its folder on PYTHONPATH.

That is how devmem follows a script and every Python process that it starts, with no change to how they run.
Any version of Python may come here, so this file uses only old syntax.
"""

import os
import sys

TYPE_CHECKING = False  # Importing it from `typing` would load that module.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    # The compiled core suits only the Python that started the run.
    if os.environ.get("DEVMEM_RUN_PYTHON") == sys.prefix + " " + sys.version:
        shadows = _load_shadows().Shadows()
        with shadows:
            # The program may not be able to import devmem by itself, as when it is run from a checkout.
            home = os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 4))
            sys.path.insert(0, home)
            try:
                from devmem._run.agent.agent import Agent
            finally:
                sys.path.remove(home)
            Agent(shadows).start()


def _load_shadows() -> "Any":
    """By its path, because importing devmem already loads standard modules that the program may shadow."""
    from importlib.machinery import SourceFileLoader

    module = type(sys)("devmem._run.agent.shadows")
    SourceFileLoader(module.__name__, os.path.join(_FOLDER, os.pardir, "shadows.py")).exec_module(module)
    return module


def _run_the_usual_one() -> None:
    """This file hides the installation's own sitecustomize, if there is one."""
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found,unused-ignore]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
try:
    _run_the_usual_one()  # First, so that devmem's import hook stands in front of any that it adds.
finally:
    _start()

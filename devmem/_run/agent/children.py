"""Follows a child process that is given a ``PYTHONPATH`` of its own.

The agent starts in a child because its folder is on that path. So wherever the program can replace the path,
the folder is put back in front. The child's `sitecustomize` takes it off `sys.path` again.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING, Any

from ..._core.import_hooks import AfterImport

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_PATH = "PYTHONPATH"
# Only at the start of a shell's command is it sure that this is an assignment, and not some program's text.
_ASSIGNMENT = re.compile(
    r"""\s*(?:cd\s+[^\s;&]+\s*(?:&&|;)\s*)?(?:export\s+|env\s+)?(?:\w+=[^\s'"`(\\]*\s+)*?PYTHONPATH=(?=\S)"""
)
_CMD_ASSIGNMENT = re.compile(r'\s*(?:cd\s[^&]+&&?\s*)?set\s+"?PYTHONPATH=(?=[^\s"&])', re.IGNORECASE)


def with_site(path: str | None) -> str:
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join([SITE, *[each for each in entries if each != SITE]])


def follow_children() -> None:
    settings = {name: value for name, value in os.environ.items() if name.startswith("DEVMEM_RUN_")}

    def environment(command: Any, given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
        """A new environment is left as it is, unless it is for Python."""
        try:
            text = {os.fsdecode(name): os.fsdecode(value) for name, value in (given or {}).items()}
        except (TypeError, AttributeError):  # The call itself will say what is wrong.
            return given
        if given is None or not (_is_python(command) or settings.keys() <= text.keys()):
            return given
        return {**settings, **text, _PATH: with_site(text.get(_PATH))}

    def starting(real: Callable[..., Any]) -> Callable[..., Any]:
        def start(path: Any, argv: Any, env: Any, *more: Any, **options: Any) -> Any:
            return real(path, argv, environment(argv, env), *more, **options)

        return start

    def constructing(real: Callable[..., None]) -> Callable[..., None]:
        def construct(self: object, args: Any, *more: Any, **options: Any) -> None:
            if "env" in options:
                options["env"] = environment(args, options["env"])
            real(self, _command(args, options.get("shell")), *more, **options)
            self.args = args  # type: ignore[attr-defined]

        return construct

    def watch_subprocess(name: str) -> None:
        if isinstance(
            popen := getattr(sys.modules[name], "Popen", None), type
        ):  # Unless it is the program's.
            _wrap(popen, "__init__", constructing)

    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _wrap(os, name, starting)
    _wrap(os, "system", lambda real: lambda command: real(_command(command, True)))
    # `os.environ` calls these two. It goes on showing what the program has set.
    put = os.putenv
    _wrap(
        os,
        "putenv",
        lambda real: (
            lambda name, value: real(name, with_site(os.fsdecode(value)) if _is_path(name) else value)
        ),
    )
    _wrap(os, "unsetenv", lambda real: lambda name: put(name, SITE) if _is_path(name) else real(name))
    if "subprocess" in sys.modules:
        watch_subprocess("subprocess")
    AfterImport(["subprocess"], watch_subprocess)


def _wrap(owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
    real = getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(wrapper(real)))


def _is_python(command: object) -> bool:
    program = command[0] if isinstance(command, (list, tuple)) and command else None
    return isinstance(program, (str, os.PathLike)) and os.path.basename(os.fsdecode(program)).startswith(
        "python"
    )


def _is_path(name: object) -> bool:
    return name == (_PATH.encode() if isinstance(name, bytes) else _PATH)


def _command(command: Any, is_for_a_shell: object) -> Any:
    """With our folder put into ``PYTHONPATH=src python job.py``, or the same after ``env`` or ``sh -c``."""
    if isinstance(command, str) and is_for_a_shell:
        assignment, site = (_CMD_ASSIGNMENT, SITE) if os.name == "nt" else (_ASSIGNMENT, shlex.quote(SITE))
        end = found.end() if (found := assignment.match(command)) else 0
        return f"{command[:end]}{site}{os.pathsep}{command[end:]}" if end else command
    if type(command) in (list, tuple) and len(command) > 2 and all(type(each) is str for each in command[:3]):
        program, first, second, *rest = command
        if os.path.basename(program) == "env" and first.startswith(f"{_PATH}="):
            return [program, f"{_PATH}={with_site(first.partition('=')[2])}", second, *rest]
        if os.path.basename(program) in ("sh", "bash") and first == "-c":
            return [program, first, _command(second, True), *rest]
    return command

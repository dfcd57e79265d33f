"""The files that a command writes."""

from __future__ import annotations

import os
from pathlib import Path

from .._run.supervisor import UsageError
from .._system.files import replace

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


class Output:
    """A file that `flag` names. It is checked at once, without a change. `inputs` may not be overwritten."""

    def __init__(self, flag: str, name: str, inputs: list[str]) -> None:
        rank = next((os.environ[each].strip() for each in _RANKS if os.environ.get(each, "").strip()), "0")
        self._pattern = os.path.abspath(os.path.expanduser(name.replace("{rank}", rank)))
        path = self.path(os.getpid())
        existed = os.path.lexists(path)
        is_input = path.exists() and any(os.path.exists(each) and path.samefile(each) for each in inputs)
        if is_input or path.suffix == ".py":
            raise UsageError(f"{flag} needs a file name of its own, and would overwrite {name!r}.")
        if path.is_dir():  # Windows would only say that permission is denied.
            raise UsageError(f"cannot write {flag} {name!r}: it is a directory.")
        try:
            path.open("a").close()
        except OSError as error:
            raise UsageError(f"cannot write {flag} {name!r}: {error.strerror}.") from error
        if not existed:
            path.unlink()

    def path(self, pid: int) -> Path:
        return Path(self._pattern.replace("{pid}", str(pid)))

    def is_stream(self, pid: int) -> bool:
        """Whether it is something like /dev/stdout, which can be written once and not replaced."""
        path = self.path(pid)
        is_special = (
            os.name == "posix" and path.parts[1:2] in (("dev",), ("proc",)) and "shm" not in path.parts
        )
        return is_special or (path.exists() and not path.is_file())

    def write(self, pid: int, text: str) -> None:
        """A reader sees the old content or the new, and never a part."""
        data = text.encode("utf-8", "backslashreplace")
        if self.is_stream(pid):
            with self.path(pid).open("ab") as stream:
                stream.write(data)
            return
        path = self.path(pid).resolve()
        part = path.with_name(f".{path.name}.{os.getpid()}.part")
        try:
            part.write_bytes(data)
            replace(part, path)
        finally:
            part.unlink(missing_ok=True)

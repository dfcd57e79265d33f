"""How much more memory the host will give. Past that, Linux kills a process and raises no error."""

from __future__ import annotations

import sys
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Iterator


class HostMemory(NamedTuple):
    owner: str
    total: int
    available: int


class _CgroupFiles(NamedTuple):
    folder: str
    limit: str
    usage: str
    prefix: str  # Of the figures in memory.stat that include the group's children.


_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the name of the controller, which is empty in version 2.
_FILES = {
    "": _CgroupFiles("", "memory.max", "memory.current", ""),
    "memory": _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def host_memory(*, with_swap: bool = False) -> list[HostMemory]:
    """The machine's, and that of each container or batch job with a limit that this process is in."""
    import psutil  # Here, as it is slow to import.

    ram, swap = psutil.virtual_memory(), psutil.swap_memory().free if with_swap else 0
    found = [HostMemory("the host", ram.total, ram.available + swap)]
    for folder, files in _cgroups():
        try:
            if (limit := int((folder / files.limit).read_bytes())) >= ram.total + swap:
                continue
            room = limit - int((folder / files.usage).read_bytes())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
            cache = int(stats[f"{files.prefix}active_file"]) + int(stats[f"{files.prefix}inactive_file"])
        except (OSError, ValueError, KeyError):  # It has no limit, or lies outside the container.
            continue
        found.append(HostMemory("this container or job", limit, max(room + cache, 0)))
    return found


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """The folder of this process's control group, and those above it, whose limits hold too."""
    if sys.platform != "linux":
        return
    try:
        lines = _MEMBERSHIP.read_text("utf-8", "surrogateescape").splitlines()
    except OSError:  # /proc is not mounted.
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for files in filter(None, map(_FILES.get, controllers.split(","))):
            yield from [(_CGROUPS / files.folder / each, files) for each in (group, *group.parents)]

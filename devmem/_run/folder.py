"""The temporary folder of a run, where each process leaves its files.

- ``run.header``: the supervisor's. It has the command, and the children that could not be followed.
- ``PID-TIME.seen``: the agent has started in that process.
- ``PID-TIME.json``: its latest record.
- ``PID-TIME.crash``: where it crashed, in the format of ``agent/crash_file.h``.
"""

from __future__ import annotations

import json
import sys
from array import array
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .._core.origins import is_users_file
from .._system.files import replace
from .._system.processes import ending_of, signal_name
from .judge.combining import assemble
from .judge.process import Verdict, judge
from .record import Crash, Record, empty_record, parse_record

if TYPE_CHECKING:
    from .report import Report

PREFIX, LOCK = "devmem-run-", "run.lock"
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT")
_ABORTED = 3  # On Windows, the exit code after a handler of SIGABRT has run. A program may exit with it too.


class Header(TypedDict):
    command: str
    pid: int  # Of the main process.
    started: float
    unfollowed: list[str]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        # By each file's name. A file is read and judged again only once it has been replaced.
        self._records: dict[str, tuple[object, Record]] = {}
        self._verdicts: dict[str, Verdict] = {}

    def write_header(self, header: Header) -> None:
        with suppress(OSError):  # The disk is full.
            (self.path / "run.part").write_text(json.dumps(header))
            replace(self.path / "run.part", self.path / "run.header")

    def read_header(self) -> Header:
        header: Header = json.loads((self.path / "run.header").read_bytes())
        return header

    def followed(self) -> set[int]:
        return {int(file.name.partition("-")[0]) for file in self.path.glob("*.seen")}

    def records(self, header: Header) -> dict[str, Record]:
        """The main process's comes first."""
        for file in self.path.glob("*.json"):
            with suppress(OSError, ValueError):  # The disk was full.
                status = file.stat()
                version = (status.st_ino, status.st_mtime_ns, status.st_size)
                if self._records.get(file.stem, (None,))[0] != version:
                    self._records[file.stem] = (version, parse_record(file.read_bytes()))
        found = {name: record for name, (_, record) in self._records.items()}
        for file in self.path.glob("*.crash"):
            pid, _, nanoseconds = file.stem.partition("-")
            record = found.get(file.stem) or empty_record(int(pid), "python", int(nanoseconds) / 1e9)
            found[file.stem] = record | {"crash": _read_crash(file)}
        if all(each["pid"] != header["pid"] for each in found.values()):
            found["main"] = empty_record(header["pid"], "main", header["started"])
        # After `exec` a process has a second record, which is the one that goes on.
        return dict(
            sorted(found.items(), key=lambda item: (item[1]["pid"] != header["pid"], item[1]["started"]))
        )

    def report(self, header: Header, code: int | None) -> Report:
        """`code` is the program's `Popen.returncode`, which is None while it runs."""
        ending = None if code is None else ending_of(code)
        records = self.records(header)
        own = [name for name, each in records.items() if each["pid"] == header["pid"]]
        if sys.platform == "win32" and code == _ABORTED and any(records[name]["crash"] for name in own):
            ending = "SIGABRT"
        if code is not None and ending is None:  # A driver's handler has swallowed the signal.
            records |= {name: records[name] | {"crash": None} for name in own if records[name]["crash"]}
        # The program may have replaced devmem's handler.
        if ending in _CRASHES and not any(records[name]["crash"] for name in own):
            records[own[-1]] = records[own[-1]] | {"crash": Crash(signal=ending, calls=())}
        for name, record in records.items():
            if name not in self._verdicts or self._verdicts[name].record is not record:
                self._verdicts[name] = judge(record)
        verdicts = [self._verdicts[name] for name in records]
        return assemble(
            header["command"],
            verdicts,
            finished=code is not None,
            ending=ending,
            unfollowed=header["unfollowed"],
        )


def _read_crash(file: Path) -> Crash | None:
    data = file.read_bytes()
    numbers = iter(array("i", data[: len(data) // 4 * 4]))
    if not (number := next(numbers, 0)):
        return None

    def text() -> str:
        return "".join(map(chr, islice(numbers, next(numbers, 0))))

    calls = [(text(), line, text()) for line in numbers]
    users = [call for call in calls if is_users_file(call[0]) and call[0] != "<string>"]
    return Crash(signal=signal_name(number), calls=list(dict.fromkeys(users or calls))[:4])

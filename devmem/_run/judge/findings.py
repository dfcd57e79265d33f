"""All the findings of one process. Those that share a cause become one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.units import format_bytes
from ..report import Finding, absorb
from . import faults, waste
from .growth import Rise, growth_findings, tensor_finding, tensor_rise
from .out_of_memory import out_of_memory
from .untracked import untracked_growth

if TYPE_CHECKING:
    from ..record import Line, Record

_MAX_UNCLOSED = 10


def findings_of(record: Record, rises: list[Rise]) -> list[Finding]:
    return [each | {"pid": record["pid"]} for each in _Findings(record, rises).found]


class _Findings:
    """Each step adds findings, and gives those that are only a symptom to the finding of their cause."""

    def __init__(self, record: Record, rises: list[Rise]) -> None:
        self._record = record
        self._growth = growth_findings(record, rises)
        self._tensors = [tensor_finding(rise) for each in record["tensors"] if (rise := tensor_rise(each))]
        self._unclosed: list[tuple[Finding, Line]] = []
        self.found = [*[each for each, _ in self._growth], *self._tensors]
        self.found += [*waste.cycles(record), *waste.backlog(record)]
        for device in record["devices"]:
            self.found += waste.context_loops(device)
            self.found += waste.library_caches(device, record["peak_bytes"])
            self.found += waste.pinned(device)
        self._add_unclosed()
        self._add_untracked()
        self._add_shortages()
        self._add_faults()

    def _add(self, new: Finding, causes: list[Finding], text: str) -> None:
        """`text` is what the first of `causes` says of it, if there is one."""
        if causes:
            absorb(causes[0], new, text)
        else:
            self.found.append(new)

    def _merge(self, cause: Finding, symptom: Finding, text: str) -> None:
        if any(each is symptom for each in self.found):
            self.found = [each for each in self.found if each is not symptom]
            absorb(cause, symptom, text)

    def _add_unclosed(self) -> None:
        """A buffer that a growing container keeps is also never closed."""
        record = self._record
        self._unclosed += [(faults.left_open(each), each["line"]) for each in record["left_open"]]
        self._unclosed += [
            (faults.finalized(each), each["line"]) for each in record["finalized"][:_MAX_UNCLOSED]
        ]
        for new, line in self._unclosed:
            self._add(new, [each for each, lines in self._growth if line in lines], _headline(new))

    def _add_untracked(self) -> None:
        leaks = [each for each, _ in self._growth]
        for meter in self._record["untracked"]:
            if new := untracked_growth(meter, self._record["seconds"]):
                # Arrays that leak on a CPU device keep host memory too, such as the driver's records of them.
                is_echo = meter["counts_host_memory"] and new["bytes"] <= 3 * sum(
                    each["bytes"] for each in leaks
                )
                causes = leaks if is_echo else [each for each in self.found if each["kind"] == "contexts"]
                self._add(
                    new, causes, f"That may be why untracked memory grew by {format_bytes(new['bytes'])}."
                )

    def _add_shortages(self) -> None:
        growing = {line for _, lines in self._growth for line in lines}
        for new, cause in out_of_memory(self._record, growing):
            symptoms = [each for each, lines in self._growth if not lines.isdisjoint(cause.lines)]
            symptoms += [each for each, line in self._unclosed if line in cause.lines]
            symptoms += [each for each in self.found if each["kind"] in cause.symptoms]
            for symptom in symptoms + self._tensors * (cause.name == "tensors"):
                if symptom["device"] == new["device"]:
                    self._merge(new, symptom, _headline(symptom))
            # A traceback that held the memory at that moment is a cycle once it has been replaced.
            for symptom in [each for each in self.found if each["kind"] == "cycle"]:
                if any((symptom["file"], symptom["line"]) == line[:2] for line in cause.lines):
                    self._merge(new, symptom, "")
            self.found.append(new)

    def _add_faults(self) -> None:
        """After a refused call or a bad write, a crash is only what came of it."""
        record = self._record
        causes = [*map(faults.misuse, record["misuses"]), *map(faults.corruption, record["damage"])]
        self.found += causes
        if crash := record["crash"]:
            new = faults.crashed(crash, is_sanitizing=record["is_sanitizing"])
            self._add(new, causes, f"The program then {faults.death(crash)}.")


def _headline(found: Finding) -> str:
    return found["text"].partition("\n")[0] + "."

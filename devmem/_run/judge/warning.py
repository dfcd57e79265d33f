"""The one line that `devmem run` prints while the program runs, once it is sure of growth."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._core.units import format_bytes, format_duration, format_rate
from .growth import place_of, rises_in, tensor_rise

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..record import Record

_SURE_SECONDS = 1.0


class GrowthWarning:
    """A set-up loop also grows while it lasts. So the verdict must stand for a second, as memory rises."""

    def __init__(self) -> None:
        # For each subject: when it was first judged to grow, and what it held then and at the last look.
        self._suspects: dict[tuple[int, str, str], tuple[float, int, int]] = {}

    def look(self, records: Sequence[Record]) -> str | None:
        """Takes the latest record of each process, the main one first. Gives the line once it is sure."""
        earlier, self._suspects = self._suspects, {}
        for record in records:
            for subject, device, held in () if record["finished"] else _growing(record):
                key, now = (record["pid"], subject, device), record["seconds"]
                since, first, last = earlier.get(key, (now, held, held))
                self._suspects[key] = (since, first, held)
                if now - since >= _SURE_SECONDS and held > max(first, last):
                    where = "" if record is records[0] else f"in process {record['pid']}, "
                    rate = (held - first) / (now - since)
                    rooms = [each["room"] for each in record["devices"] if each["id"] == device]
                    left = f", about {format_duration(rooms[0] / rate)} left at that rate" if rooms else ""
                    return (
                        f"devmem [{format_duration(now)}]: {where}{subject} on {device}: "
                        f"+{format_rate(rate)} per second, {format_bytes(held)} held{left}"
                    )
        return None


def _growing(record: Record) -> Iterator[tuple[str, str, int]]:
    for stack, _, keeps_growing, _ in rises_in(record, is_running=True):
        if keeps_growing and not stack["is_in_comprehension"] and not stack["on_host"]:
            yield f"{place_of(stack)} keeps growing", stack["device"], stack["nbytes"]
    for tensors in record["tensors"]:
        if rise := tensor_rise(tensors, is_running=True):
            holder = f" in {rise.holder['name']}," if rise.holder else ""
            yield f"PyTorch's tensors{holder} keep growing", rise.device, rise.held

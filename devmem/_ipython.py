"""The ``%%devmem`` cell magic, which ``%load_ext devmem`` adds."""

from __future__ import annotations

from typing import Any

from ._reports.recording import Recording
from ._reports.runs import assemble
from ._reports.text import render_text


def register(shell: Any) -> None:
    def devmem(line: str, cell: str) -> None:
        """Run the cell, and print what devmem finds in the device memory that it allocates."""
        recording = Recording()
        try:
            recording.track()
            result = shell.run_cell(cell)
            state = recording.finish(result.error_in_exec)
        finally:
            recording.stop()
        print(render_text(assemble("a cell", [state], finished=True, ending=None)))

    shell.register_magic_function(devmem, "cell")

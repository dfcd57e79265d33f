"""The ``%%devmem`` cell magic, which ``%load_ext devmem`` adds. That also turns tracking on."""

from __future__ import annotations

from typing import Any

from ._run.collect.recording import Recording
from ._run.judge.combining import assemble
from ._run.judge.process import judge
from ._run.show.text import render_text
from ._tracking.switch import keep_tracking


def register(shell: Any) -> None:
    keep_tracking()

    def devmem(line: str, cell: str) -> None:
        """Run the cell, and print what devmem finds in the device memory that it allocates."""
        recording = Recording()
        try:
            recording.track()
            result = shell.run_cell(cell)
            record = recording.finish(result.error_in_exec, is_fatal=False)
        finally:
            recording.stop()
        print(render_text(assemble("a cell", [judge(record)], finished=True)))

    shell.register_magic_function(devmem, "cell")

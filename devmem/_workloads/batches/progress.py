"""A progress bar where a person is watching, and nothing in a log."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_DELAY = 1.0  # Seconds. A shorter job shows nothing.


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


@contextmanager
def progress(rows: int) -> Iterator[Callable[[int], object]]:
    """Gives a function that adds to the rows that are done."""
    if not _is_watched():  # Even a disabled bar would start tqdm's thread, and make a lock for processes.
        yield lambda count: None
        return
    # The text bar, also in a notebook, where the other kind warns unless ipywidgets is installed.
    from tqdm import tqdm

    with tqdm(total=rows, desc="map_batches", unit=" rows", delay=_DELAY, dynamic_ncols=True) as bar:
        yield bar.update

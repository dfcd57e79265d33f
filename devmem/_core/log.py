"""How devmem tells of trouble that it cannot raise: through the ``devmem`` logger, and as gaps in a report.

Most programs never log, so `logging` is imported only when one does.
"""

from __future__ import annotations


def warning(message: str, *args: object) -> None:
    import logging

    logging.getLogger("devmem").warning(message, *args, stacklevel=2)


def error(message: str, *args: object) -> None:
    import logging

    logging.getLogger("devmem").error(message, *args, stacklevel=2)


_MAX_GAPS = 10

gaps: list[str] = []  # What devmem has failed to see. A report lists them, and then gives no all-clear.


def note_gap(text: str) -> None:
    if text not in gaps and len(gaps) < _MAX_GAPS:
        gaps.append(text)


def note_unguarded(what: str) -> None:
    """The sanitizer is on, and this memory has no guard bytes. Each kind is logged once."""
    text = f"the sanitizer cannot guard {what}"
    if text not in gaps:
        gaps.append(text)
        warning("%s, so it will not see a bad write there.", text)

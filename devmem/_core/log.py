"""The ``devmem`` logger. Most programs never log, so `logging` is imported only when one does."""

from __future__ import annotations


def warning(message: str, *args: object) -> None:
    import logging

    logging.getLogger("devmem").warning(message, *args, stacklevel=2)


def error(message: str, *args: object) -> None:
    import logging

    logging.getLogger("devmem").error(message, *args, stacklevel=2)

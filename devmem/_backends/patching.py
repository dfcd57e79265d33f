"""Replaces a library's attributes in a way that can be undone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contextlib import ExitStack


def patch(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    original = vars(owner)[name]

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name) is replacement:  # If someone patched over us, theirs stays.
            setattr(owner, name, original)

    setattr(owner, name, replacement)

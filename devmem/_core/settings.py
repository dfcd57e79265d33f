"""Reads on/off environment variables."""

from __future__ import annotations

import os

_ON, _OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


def switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip().strip("'\"").lower()
    if text and text not in _ON + _OFF:
        raise ValueError(f"cannot read {name}={os.environ[name]!r}. Set it to 'on' or 'off'.")
    return text in _ON if text else default

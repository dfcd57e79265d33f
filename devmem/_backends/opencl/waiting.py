"""Waits for queued work, unless that work may be waiting for this very thread."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

import pyopencl as cl

from ..._core.queues import all_done
from .queue import Marker

if TYPE_CHECKING:
    from ..._core.queues import Fence

# Seconds to wait: while a user event is known to be open, before looking for one, and in all.
_BRIEFLY, _BEFORE_LOOKING, _AT_MOST = 0.02, 0.25, 60.0

_user_events: list[cl.UserEvent] = []  # Those that were open at the last look.


def finish_unless_stuck(fences: list[Fence]) -> bool:
    """Work behind a user event starts only once the program sets it. No driver says which work that is."""
    if _keep_open(_user_events):
        return all_done(fences, _BRIEFLY)
    if all_done(fences, _BEFORE_LOOKING):
        return True
    is_stuck = _keep_open([each for each in gc.get_objects() if issubclass(type(each), cl.UserEvent)])
    return all_done(fences, 0.0 if is_stuck else _AT_MOST)


def _keep_open(events: list[cl.UserEvent]) -> bool:
    _user_events[:] = [each for each in events if not Marker(each).done]
    return bool(_user_events)

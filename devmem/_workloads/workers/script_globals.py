"""The globals of the user's script, in processes that have never run it.

A function from the script travels with the globals that it uses. cloudpickle would give each arrival a copy
of its own, so a pool's `initializer` could set nothing for the pool's tasks. Here they all share one dict.
"""

from __future__ import annotations

import functools
from types import FunctionType
from typing import TYPE_CHECKING, Any

from . import messages

if TYPE_CHECKING:
    from collections.abc import Callable

_globals: dict[str, Any] = {}


def start_afresh() -> None:
    """Each call of a worker gets the values that the globals had when it was submitted."""
    global _globals
    _globals = {}


class Pickler(messages.Pickler):
    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        is_scripts = type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"
        if reduced is NotImplemented or not is_scripts:
            return reduced
        make, (code, module_attributes, *others), *state, set_state = reduced
        arguments = code, _Globals(module_attributes), *others
        return make, arguments, *state, functools.partial(_set_state, set_state)


class _Globals:
    """It arrives as that process's dict."""

    def __init__(self, module_attributes: dict[str, Any]) -> None:
        self._module_attributes = module_attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_globals, (self._module_attributes,)


def _own_globals(module_attributes: dict[str, Any]) -> dict[str, Any]:
    _globals.update(module_attributes)
    return _globals


def _set_state(set_state: Callable[..., None], function: FunctionType, state: Any) -> None:
    """A global that the process has already stays as it is."""
    attributes, slots = state
    new = {name: value for name, value in slots["__globals__"].items() if name not in function.__globals__}
    set_state(function, (attributes, {**slots, "__globals__": new}))

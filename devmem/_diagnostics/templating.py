"""Renders the HTML templates. Labels and paths are users' text, so everything is escaped."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from .._core.sizes import format_bytes

if TYPE_CHECKING:
    from jinja2 import Environment


@functools.cache
def _environment() -> Environment:
    import jinja2  # Here, to keep it out of `import devmem`.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["bytes"] = format_bytes
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)

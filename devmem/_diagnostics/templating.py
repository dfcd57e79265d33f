"""Renders the HTML templates. Labels and paths are users' text, so everything is escaped."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from .._core.units import format_bytes

if TYPE_CHECKING:
    from jinja2 import Environment


@functools.cache
def _environment(package: str) -> Environment:
    import jinja2  # Here, to keep it out of `import devmem`.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["bytes"] = format_bytes
    return environment


def render(package: str, template: str, **values: object) -> str:
    return _environment(package).get_template(template).render(values)

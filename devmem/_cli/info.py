"""``devmem info``."""

from __future__ import annotations

import dataclasses
import json

from .. import _backends
from .._core.errors import NoDeviceError
from .._core.gate import COMPILED


def info(*, as_json: bool) -> int:
    devices, problems = [], {}
    for name in _backends.LIBRARIES:
        try:
            devices += _backends.list_devices(name)
        except NoDeviceError as error:
            problems[name] = str(error)
    if as_json:
        listed = [dataclasses.asdict(device) for device in devices]
        print(
            json.dumps({"format": 1, "compiled": COMPILED, "devices": listed, "problems": problems}, indent=2)
        )
    else:
        core = "compiled" if COMPILED else "interpreted (install with a C compiler for a faster one)"
        print(*devices, *problems.values(), f"devmem's core is {core}.", sep="\n")
    return 0

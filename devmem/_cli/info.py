"""``devmem info``."""

from __future__ import annotations

import dataclasses
import json

from .._core import loader
from .._core.errors import NoDeviceError


def info(*, as_json: bool) -> int:
    devices, problems = [], {}
    for name in loader.LIBRARIES:
        try:
            devices += loader.list_devices(name)
        except NoDeviceError as error:
            problems[name] = str(error)
    if as_json:
        listed = [dataclasses.asdict(device) for device in devices]
        print(json.dumps({"format": 1, "devices": listed, "problems": problems}, indent=2))
    else:
        print(*devices, *problems.values(), sep="\n")
    return 0

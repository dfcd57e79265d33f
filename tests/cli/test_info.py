import json

import devmem
from devmem._core.units import format_bytes
from tests.support import GiB, python, run


def test_info_lists_every_device_with_its_whole_size(backend):
    listed = json.loads(python("-P", "-m", "devmem", "info", "--json").stdout)
    assert [each["id"] for each in listed["devices"]] == [info.id for info in devmem.devices()]
    assert list(listed) == ["format", "devices", "problems"] and backend not in listed["problems"]
    size = listed["devices"][0]["total_bytes"]
    assert size > 4 * GiB and format_bytes(size) in python("-P", "-m", "devmem", "info").stdout


def test_info_says_why_a_back_end_is_missing_or_broken():
    text = run("""
        import sys
        sys.modules["cupy"] = sys.modules["pyopencl._cl"] = None
        from devmem._cli import main
        main(["info"])
    """).stdout
    assert "cupy is not installed" in text and "cupy-cuda12x" in text
    assert "pyopencl fails to import" in text and "pyopencl._cl" in text

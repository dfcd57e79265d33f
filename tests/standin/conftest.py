"""The tests here are about the stand-in, so they are left out on a real GPU."""

import gc

import pytest

from tests import standin


def pytest_ignore_collect():
    return None if standin.loaded() else True


@pytest.fixture(autouse=True)
def quiet_devices():
    from cupy.cuda import Device, runtime

    # Collecting another test's garbage would free memory, which runs held work.
    gc.collect()
    capacity = runtime.memGetInfo()[1]
    yield
    standin.set_sticky(0)
    standin.fail_after(0)
    standin.set_capacity(capacity)
    for device in (0, 1):
        Device(device).synchronize()

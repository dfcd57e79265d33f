import pytest

from tests.support import ROOT, python

PROGRAM = """
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import devmem

with devmem.alloc(4, np.float32) as buf:
    assert_type(buf, devmem.Buffer[np.float32])
    assert_type(buf.get(), NDArray[np.float32])
assert_type(devmem.alloc(4), devmem.Buffer[np.uint8])
assert_type(devmem.context().zeros((2, 2), np.dtype(np.int16)), devmem.Buffer[np.int16])
assert_type(devmem.Pool().to_device(np.ones(3, np.float64)), devmem.Buffer[np.float64])

@dataclass
class Shot(devmem.Record):
    medium: devmem.Borrowed[devmem.Buffer[np.float32]]

@devmem.scoped
def first(shot: Shot) -> devmem.Buffer[np.float32]:
    return shot.medium

with Shot(buf) as shot, devmem.scope() as scope:
    assert_type(scope.keep(first(shot)), devmem.Buffer[np.float32])
assert_type(buf[1:3].reshape((2, 1))[0], devmem.Buffer[np.float32])
assert_type(buf.view(np.int16), devmem.Buffer[np.int16])
assert_type(devmem.context().pinned(4), devmem.HostBuffer[np.uint8])
with devmem.pinned(4, np.float32) as host:
    assert_type(host.array, NDArray[np.float32])
    assert_type(buf.get_async(out=host).wait(), NDArray[np.float32])
    assert_type(buf.set_async(host), devmem.Transfer[np.float32])

class Plan:
    def close(self) -> None: ...

@dataclass
class Stage(devmem.Record):
    plan: devmem.Owned[Plan]

def returns_inside_a_scope() -> Plan:
    with devmem.scope() as scope:
        assert_type(devmem.use(TemporaryDirectory()), str)
        assert_type(scope.use(buf), devmem.Buffer[np.float32])
        return assert_type(Stage(devmem.use(Plan())).plan, Plan)

assert_type(devmem.map_batches(lambda batch: batch, "in.npy", "out.npy"), NDArray[Any])
assert_type(devmem.map_batches(lambda batch: batch, np.ones(3), list[float]()), list[float])

devmem.alloc(1.5)  # type: ignore[call-overload]
"""


def test_a_users_mypy_infers_the_element_type(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = python(
        "-m", "mypy", "--strict", "--cache-dir", ROOT / "build/user-mypy", "program.py", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.only("cuda")
def test_the_cupy_stubs_match_the_installed_cupy(tmp_path):
    env = {"MYPYPATH": str(ROOT / "stubs")}
    result = python("-m", "mypy.stubtest", "cupy", "--ignore-missing-stub", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stdout

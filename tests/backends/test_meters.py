"""The meters for hardware that the tests do not have, against samples written from their documentation."""

import io
import os
from types import SimpleNamespace

import pytest

import devmem
from devmem._backends import meters
from tests.marks import needs
from tests.support import KiB, MiB

# The keys are those of the Linux kernel's Documentation/gpu/drm-usage-stats.rst.
AMD = """drm-driver:\tamdgpu\ndrm-client-id:\t7\ndrm-pdev:\t0000:0b:00.0
drm-memory-vram:\t204800 KiB\ndrm-memory-gtt: \t2048 KiB\ndrm-memory-cpu: \t0 KiB\ndrm-engine-gfx:\t99 ns
"""
INTEL_CARD = """drm-driver:\txe\ndrm-client-id:\t9\ndrm-pdev:\t0000:03:00.0
drm-total-gtt:\t64 KiB\ndrm-resident-gtt:\t64 KiB\ndrm-total-vram0:\t80 MiB\ndrm-resident-vram0:\t48 MiB
drm-shared-vram0:\t16 MiB\ndrm-total-cycles-rcs:\t123456
"""
INTEL_INTEGRATED = """drm-driver:\ti915\ndrm-client-id:\t2\ndrm-pdev:\t0000:00:02.0
drm-total-system0:\t300 KiB\ndrm-total-stolen-system0:\t512
"""


@pytest.mark.parametrize(
    ("descriptors", "expected"),
    [
        ([AMD], 200 * MiB),
        ([AMD, AMD], 200 * MiB),
        ([AMD, AMD.replace("\t7", "\t8"), INTEL_CARD], 448 * MiB),
        ([INTEL_INTEGRATED], 300 * KiB + 512),
        (["pos:\t0\nflags:\t02\n"], None),
        ([], None),
    ],
    ids=["amdgpu", "one client twice", "three clients", "integrated", "an old kernel", "no GPU"],
)
@needs("DRM")
def test_the_kernels_figures_are_summed_by_client(tmp_path, descriptors, expected):
    (tmp_path / "fd").mkdir(), (tmp_path / "fdinfo").mkdir()
    for number, (text, file) in enumerate(
        [*[(each, "/dev/dri/renderD128") for each in descriptors], (AMD, "/dev/null")]
    ):
        (tmp_path / f"fd/{number}").symlink_to(file)
        (tmp_path / f"fdinfo/{number}").write_text(text)
    assert meters.DrmMeter(str(tmp_path)).process_bytes() == expected


@pytest.fixture
def nvml(monkeypatch):
    """NVML as in a container, until a test lists this process."""
    fake = SimpleNamespace(calls=0, used=500 * MiB, processes=[], nvmlDeviceGetHandleByPciBusId=str)

    def processes(handle):
        fake.calls += 1
        return fake.processes

    fake.nvmlDeviceGetComputeRunningProcesses = processes
    fake.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(used=fake.used)
    monkeypatch.setattr(meters, "_nvml", lambda: fake)
    return fake


@pytest.mark.only("cuda")
def test_where_nvml_cannot_see_the_process_a_report_gives_the_whole_card(backend, nvml):
    output = io.StringIO()
    with devmem.alloc(100 * MiB):
        assert devmem.report(file=output).devices["cuda:0"].untracked_bytes is None
    assert "iB untracked on the whole card" in output.getvalue()


@pytest.mark.only("cuda")
def test_a_report_with_an_interval_seldom_asks_nvml(backend, nvml):
    nvml.processes = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=300 * MiB)]
    with devmem.alloc(100 * MiB):
        snapshots = [devmem.report(interval=None if not n else 10, file=io.StringIO()) for n in range(200)]
    assert nvml.calls < 20 and {each.devices["cuda:0"].untracked_bytes for each in snapshots} == {200 * MiB}

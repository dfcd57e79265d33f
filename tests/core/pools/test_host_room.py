"""Spilling stops before the host runs short. The control groups here are files in the kernel's formats."""

import sys

import numpy as np
import psutil
import pytest

import devmem
from devmem._core import host_memory
from tests.marks import needs
from tests.support import GiB, MiB, run

V2 = ("memory.max", "memory.current", "anon 1\nactive_file {0}\ninactive_file {0}\n")
V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "active_file 0\ntotal_active_file {0}\ntotal_inactive_file {0}\n",
)
# What /proc/self/cgroup says, the folder that has the limit, and its files.
LAYOUTS = {
    "a container": ("0::/", "", V2),
    "a batch job's step": ("0::/slurm/job_7/step_0", "slurm/job_7", V2),
    "a container, version 1": ("5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/", "memory", V1),
    "a batch job, version 1": ("4:memory:/slurm/job:7", "memory/slurm/job:7", V1),
}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(limit, usage, layout="a container", cache=0):
        membership, folder, (limit_file, usage_file, stat) = LAYOUTS[layout]
        (tmp_path / "cgroup").write_text(membership + "\n")
        (group := tmp_path / "fs" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in [
            (limit_file, limit),
            (usage_file, usage),
            ("memory.stat", stat.format(cache // 2)),
        ]:
            (group / name).write_text(f"{text}".strip() + "\n")

    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "fs")
    return confine


@pytest.mark.parametrize("layout", LAYOUTS)
@needs("control groups")
def test_a_limit_is_found_wherever_it_is_set_and_the_file_cache_counts_as_free(confine, layout):
    confine(GiB, 900 * MiB, layout, cache=100 * MiB)
    assert host_memory.host_memory()[1:] == [("this container or job", GiB, 224 * MiB)]


@pytest.mark.parametrize(
    ("layout", "limit"), [("a container", "max"), ("a batch job, version 1", 2**63 - 4096)]
)
@needs("control groups")
def test_a_group_without_a_limit_is_left_out(confine, layout, limit):
    confine(limit, MiB, layout)
    assert [each.total for each in host_memory.host_memory()] == [psutil.virtual_memory().total]


@needs("control groups")
def test_spilling_stops_a_tenth_before_a_containers_limit_and_all_can_still_come_back(backend, confine):
    def follow_usage():
        confine(100 * MiB, 70 * MiB + devmem.snapshot().spilled_bytes)

    with devmem.Pool(limit="4MiB", spill=True):
        history = []
        with pytest.raises(devmem.OutOfMemoryError) as raised:
            for byte in range(100):
                follow_usage()
                history.append(devmem.to_device(np.full(MiB, byte, np.uint8)))
        assert str(raised.value).endswith(
            "No more can be spilled, as this container or job has only 10.0 MiB of its 100.0 MiB of memory "
            "left. 20.0 MiB is spilled already."
        )
        assert devmem.available_bytes() == 0
        for byte, buffer in enumerate(history):
            assert (buffer.array.get() == byte).all()
        devmem.close(history[:8])
        follow_usage()
        assert devmem.zeros(4 * MiB, np.uint8).nbytes


@needs("control groups")
def test_share_heeds_a_batch_jobs_limit(confine):
    confine(100 * MiB, 99 * MiB, "a batch job's step")
    with pytest.raises(devmem.OutOfMemoryError, match=r"only 1\.0 MiB"), devmem.share(np.ones(MiB)):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limit on the address space")
def test_memory_that_the_system_refuses_is_the_same_error(backend):
    run("""
        import resource, psutil, pytest, devmem
        with devmem.Pool(limit="64MiB", spill=True):
            history = [devmem.zeros(32 << 20, "u1") for _ in range(4)]
            most = psutil.Process().memory_info().vms + (150 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
            with pytest.raises(devmem.OutOfMemoryError, match="the system refused 32.0 MiB more of host"):
                while True:
                    history.append(devmem.alloc(32 << 20))
            assert not history[0].get(stop=100).any()
    """)

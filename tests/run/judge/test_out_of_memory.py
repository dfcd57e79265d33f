"""Causes that no program can bring about on a CPU device or on the stand-in, from made-up records."""

import pytest

from devmem._run.judge.process import judge
from devmem._run.record import Cache, Shortage, empty_record
from tests.support import GiB, MiB

LINE = ("job.py", 7, "main")
SHORTAGE = Shortage(
    device="opencl:0", line=LINE, library="", nbytes=GiB, message="", count=1, limit=None, backlog=0,
    total_bytes=8 * GiB, largest=2 * GiB, free_bytes=None, in_use=100 * MiB, untracked=None, held=(),
    caches=(), kept_blocks=(), tensor_holders=(), temporaries=(0, 0), is_in_comprehension=False,
    thread="MainThread", threads=(), other_cards=(), spilling="",
)  # fmt: skip
POOL = Cache(owner="PyOpenCL", in_use=0, cached=7 * GiB, how_to_empty="your_pool.free_held()")


@pytest.mark.parametrize(
    ("facts", "cause", "fix"),
    [
        (
            {"free_bytes": 0, "untracked": 300 * MiB},
            "7.9 GiB of the card belonged to something else: other",
            "nvidia-smi",
        ),
        ({"untracked": 7 * GiB}, "another library in this process", "process of its own"),
        ({"backlog": 7 * GiB}, "7.0 GiB had been released", "queue.finish()"),
        ({"caches": [POOL]}, "7.0 GiB was only in the cache of PyOpenCL's pool", "free_held()"),
        ({"spilling": "host is full"}, "the host's memory had run short", "more host memory"),
    ],
)
def test_the_cause_leads(facts, cause, fix):
    (found,) = judge(empty_record(1, "job.py", 0.0) | {"shortages": [SHORTAGE | facts]}).findings
    headline, second, third = found["text"].split("\n")
    assert "job.py:7 in main asked for 1.0 GiB" in headline and cause in second and fix in third

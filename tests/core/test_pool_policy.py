"""The native pool takes one of the policy's decisions by itself, and must take it in the same way."""

import pytest

import devmem
from benchmarks import traces
from devmem._core.pool_policy import CachingPool

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.exact_figures]


def test_a_settled_loop_over_varied_sizes_never_asks_the_policy(monkeypatch):
    refills, refill = [], CachingPool.refill
    monkeypatch.setattr(CachingPool, "refill", lambda *given: refills.append(refill(*given)))
    steps, counts = traces.varied_slots(), []
    with devmem.Pool(), devmem.scope():
        for _ in range(8):
            traces.fill_slots(steps, devmem.alloc)
            counts.append(len(refills))
    assert 0 < counts[0] <= counts[-2] == counts[-1]


def test_a_loop_over_varied_batches_gives_back_what_it_has_outgrown():
    """If it split a recurring segment whenever it could, most of these seeds would go over 1.3."""
    ratios = [traces.replay_on_devmem(traces.variable_batch(seed))[0] for seed in range(100, 120)]
    assert sum(ratio > 1.3 for ratio in ratios) <= 4

"""The policy keeps a pool close to its peak use, and does not keep the pool alive."""

import gc

import pytest

import devmem
from benchmarks import traces
from devmem._core.ledger import ledger

pytestmark = [pytest.mark.only("cuda"), pytest.mark.usefixtures("backend"), pytest.mark.exact_figures]


def test_a_loop_over_varied_batches_gives_back_what_it_has_outgrown():
    """If it split a recurring segment whenever it could, most of these seeds would go over 1.3."""
    ratios = [traces.replay_on_devmem(traces.variable_batch(seed))[0] for seed in range(100, 120)]
    assert sum(ratio > 1.3 for ratio in ratios) <= 4


def test_a_closed_pool_goes_without_the_cycle_collector():
    devmem.context()
    gc.collect()
    gc.disable()
    try:
        before = len(ledger.pools())
        for _ in range(20):
            with devmem.Pool():
                devmem.alloc(4096).close()
        assert len(ledger.pools()) == before
    finally:
        gc.enable()

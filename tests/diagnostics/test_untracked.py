"""`devmem run` samples the same untracked figure that a snapshot gives."""

import pytest

import devmem
from devmem._core.ledger import ledger
from devmem._diagnostics.books import books, totals_of
from devmem._diagnostics.library_pools import library_pools
from devmem._diagnostics.untracked import explained
from tests.run.test_run import UPLOAD
from tests.support import MiB


@pytest.mark.exact_figures
def test_a_sample_and_a_snapshot_explain_the_same_bytes(backend):
    def sampled():
        pools = library_pools()
        return explained({name: totals_of(account, pools) for name, account in ledger.accounts.items()})

    with devmem.install():
        names = {}
        exec(UPLOAD[backend], names)
        meter = ledger.accounts[devmem.context().device.id].meter
        before = sampled()[meter]
        with devmem.alloc(8 * MiB), devmem.pinned(4 * MiB):
            plain = names["new"](2 * MiB)
            assert sampled() == explained(books().devices)
            # Pinned memory is the host's, which only the meter of a CPU device shows.
            assert sampled()[meter] - before == 8 * MiB + plain.nbytes + 4 * MiB * meter.counts_host_memory

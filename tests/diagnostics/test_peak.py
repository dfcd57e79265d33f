"""`peak()` against a model that copies everything at each new peak."""

import random
import threading
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

import devmem
from tests.support import KiB, MiB, here

pytestmark = pytest.mark.usefixtures("backend")


def by_label(top):
    return {site.label: site.live_bytes + site.retained_bytes for site in top.sites}


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_blocks_are_each_exact(seed):
    rng, live, blocks = random.Random(seed), [], []
    with devmem.scope():
        for _ in range(600):
            action = rng.random()
            if action < 0.03:
                blocks.append([devmem.peak().__enter__(), -1, {}])
            elif action < 0.05 and blocks:
                top, nbytes, held = blocks.pop(rng.randrange(len(blocks)))
                top.__exit__()
                devmem.alloc(MiB).close()  # It comes too late for that block.
                for each in blocks:
                    total = sum(buf.nbytes for buf in live) + MiB
                    if total > each[1]:
                        each[1:] = total, {**tally(live), None: MiB}
                assert (top.nbytes, by_label(top)) == (nbytes, held)
            elif action < 0.55 or not live:
                live.append(devmem.alloc(rng.randint(1, 99) * KiB, label=str(rng.randrange(20))))
            else:
                live.pop(rng.randrange(len(live))).close()
            for each in blocks:
                if (total := sum(buf.nbytes for buf in live)) > each[1]:
                    each[1:] = total, tally(live)
        assert [(top.nbytes, by_label(top)) for top, _, _ in blocks] == [tuple(each[1:]) for each in blocks]


def tally(buffers):
    held = Counter()
    for each in buffers:
        held[each.label] += each.nbytes
    return dict(held)


def test_it_covers_older_plain_and_retained_memory_of_all_threads_but_not_pinned(rig):
    older = rig.upload(np.zeros(3 * KiB, np.uint8))
    with devmem.peak() as top, devmem.pinned(MiB):
        with devmem.alloc(2 * KiB) as closed:
            handle, line = closed.data, here(-1)
        thread = threading.Thread(target=lambda: rig.upload(np.zeros(MiB, np.uint8)))
        thread.start()
        thread.join()
        del handle, older
    assert top.nbytes == MiB + 5 * KiB <= devmem.snapshot().peak_bytes
    assert [(each.live_bytes, each.retained_bytes) for each in top.sites] == [
        (MiB, 0),
        (3 * KiB, 0),
        (0, 2 * KiB),
    ]
    first, _, second, third = str(top).splitlines()
    assert first == "1.0 MiB at the peak" and "before tracking began" in second and line in third


def test_an_error_leaves_the_figures_and_a_peak_that_was_never_entered_has_none():
    with pytest.raises(KeyError), ExitStack() as stack:
        top = stack.enter_context(devmem.peak())
        raise KeyError(stack.enter_context(devmem.alloc(100)))
    assert top.nbytes == 100
    with pytest.raises(RuntimeError, match="once it is entered"):
        devmem.peak().nbytes  # noqa: B018

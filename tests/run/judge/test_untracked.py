"""The verdict on untracked memory, from made-up readings of a meter, so that no timing is involved."""

import pytest

from devmem._core.origins import origin_of
from devmem._native.sites import SiteFinder
from devmem._run.collect.untracked import Losses, Running
from devmem._run.judge.untracked import keeps_losing
from tests.support import MiB

STEPS = range(1, 101)
SET_UP = [2 * n for n in range(40)]  # A first call that takes 80 MiB, as a driver's compiler does.


def with_temporaries(levels):
    return [level + extra for level in levels for extra in (0, 8)]


def grows(levels):
    """`levels` are in MiB, 10 ms apart, and all read while one line was running."""
    losses = Losses(counts_host_memory=False)
    running = Running((SiteFinder(origin_of).caller(),))
    for index, level in enumerate(levels):
        losses.add(int(level * MiB), index / 100, running, was_held_up=False)
    return any(keeps_losing(each, len(levels) / 100) for each in losses.largest())


@pytest.mark.parametrize(
    "levels",
    [
        SET_UP + with_temporaries([80] * 100),
        SET_UP + with_temporaries([80 + n % 5 for n in STEPS]),
        with_temporaries([min(20 * n, 400) for n in STEPS]),
    ],
    ids=["set-up", "set-up and a level that wanders", "a cache that filled early"],
)
def test_temporaries_do_not_make_an_early_rise_a_leak(levels):
    assert not grows(levels)


@pytest.mark.parametrize(
    "levels",
    [
        with_temporaries([0.4 * n for n in STEPS]),
        with_temporaries([6 * n**0.5 for n in STEPS]),
        with_temporaries([40 * (n // 18) for n in STEPS]),
        with_temporaries([2 * max(n - 75, 0) for n in STEPS]),
        [25 * each for each in SET_UP] + with_temporaries([2000 + 0.4 * n for n in STEPS]),
        [*SET_UP, 140, *with_temporaries([100 + 0.35 * n for n in STEPS])],
    ],
    ids=["slow", "slowing", "rare", "late", "after a far larger set-up", "below an early peak"],
)
def test_a_leak_among_temporaries_is_found(levels):
    assert grows(levels)

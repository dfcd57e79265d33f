"""The verdict of a whole run, on seeded random loops. All their memory comes through one shared helper."""

import random
from collections import deque

import pytest

from devmem._native.allocation import track_external
from devmem._native.counters import DeviceTotals, ProcessTotals
from devmem._native.sites import Origin, SiteFinder
from devmem._native.stacks import StackTable
from devmem._run.collect.stacks import read_loops, read_stacks
from devmem._run.judge.growth import rises_in
from devmem._run.record import empty_record

KiB, MiB = 1 << 10, 1 << 20


def steady(new, rng, steps):
    kept = []
    for _ in range(steps):
        kept.append(new(rng.choice([4 * KiB, MiB])))
        yield


def rare(new, rng, steps):
    kept, period = [], rng.randint(10, steps // 7)
    for step in range(steps):
        if step % period == 0:
            kept.append(new(MiB))
        yield


def rare_among_its_own_temporaries(new, rng, steps):
    kept, period = [], rng.randint(3, steps // 8)
    for step in range(steps):
        x = new(rng.randint(1, 64) * KiB)
        if step % period == 0:
            kept.append(x)
        yield


def now_and_then(new, rng, steps):
    kept = []
    for _ in range(steps):
        if rng.random() < 0.2:
            kept.append(new(MiB))
        yield


def small_among_its_own_large(new, rng, steps):
    kept = []
    for _ in range(steps):
        batch = [new(size) for size in [8, *[rng.randint(1, 64) * MiB] * rng.randint(1, 9)]]
        kept.append(batch[0])
        yield


def one_from_each_epoch(new, rng, steps):
    kept, tiles, length = [], [], rng.randint(3, steps // 20)
    for _ in range(steps):
        tiles.append(new(MiB))
        if len(tiles) == length:
            kept.append(tiles[0])
            tiles = []
        yield


def ever_larger(new, rng, steps):
    for step in range(steps):
        x = new((step + 1) * KiB)  # noqa: F841
        yield


def after_a_warm_up(new, rng, steps):
    kept = []
    for step in range(steps):
        for _ in range(20 if step < 10 else 1):
            kept.append(new(KiB))
        yield


def starting_late(new, rng, steps):
    kept, start = [], int(steps * rng.uniform(0.3, 0.75))
    for step in range(steps):
        x = new(MiB)
        if step > start:
            kept.append(x)
        yield


def temporaries(new, rng, steps):
    for _ in range(steps):
        batch = [new(int(2 ** rng.uniform(10, 28))) for _ in range(rng.randint(0, 12))]  # noqa: F841
        yield


def epochs(new, rng, steps):
    tiles, length, jitter = [], steps // rng.randint(3, 12), rng.choice([0, 0.3])
    end = length
    for _ in range(steps):
        tiles.append(new(MiB))
        if len(tiles) >= end:
            tiles, end = [], length * rng.uniform(1 - jitter, 1 + jitter)
        yield


def window(new, rng, steps):
    recent = deque(maxlen=rng.randint(2, steps * 2 // 3))
    for _ in range(steps):
        recent.append(new(rng.randint(1, 4) * MiB))
        yield


def work_queue(new, rng, steps):
    waiting, most = deque(), rng.randint(4, 64)
    for _ in range(steps):
        for _ in range(rng.randint(0, 2)):
            if len(waiting) < most:
                waiting.append(new(MiB))
        for _ in range(min(rng.randint(0, 2), len(waiting))):
            waiting.popleft()
        yield


def cache(new, rng, steps):
    found, keys, overwrites = {}, rng.randint(2, steps // 4), rng.random() < 0.5
    for _ in range(steps):
        if (key := rng.randrange(keys)) not in found or overwrites:
            found[key] = new(MiB)
        yield


def cache_filled_in_order(new, rng, steps):
    found, keys = {}, rng.randint(2, steps * 2 // 3)
    for step in range(steps):
        if step % keys not in found:
            found[step % keys] = new(MiB)
        yield


def set_up(new, rng, steps):
    layers = []
    for _ in range(rng.randint(1, 200)):
        layers.append(new(MiB))
    for _ in range(steps):
        yield


def best_so_far(new, rng, steps):
    record = 0
    for _ in range(steps):
        if (size := rng.randint(1, 10**6)) > record:
            record, work = size, new(size)  # noqa: F841
        yield


LEAKING = [
    steady, rare, rare_among_its_own_temporaries, now_and_then, small_among_its_own_large,
    one_from_each_epoch, ever_larger, after_a_warm_up, starting_late,
]  # fmt: skip
HEALTHY = [temporaries, epochs, window, work_queue, cache, cache_filled_in_order, set_up, best_so_far]


class Device(DeviceTotals):
    id = "test:0"


def flagged(shape, seed):
    """The functions that are judged to leak, when `shape` runs beside large noisy temporaries."""
    rng = random.Random(seed)
    sites = SiteFinder(lambda file: Origin.USER if file == __file__ else Origin.PLUMBING)
    process = ProcessTotals(sites)
    process.stacks, device = StackTable(sites, process.peaks, process.clock, None), Device(process)

    def new(nbytes):
        return track_external(device, nbytes)

    steps = rng.randint(200, 1000)
    parts = [shape(new, rng, steps), temporaries(new, rng, steps)]
    for _ in range(steps):
        for part in parts:
            next(part)
    stacks = process.stacks.stacks
    record = empty_record(0, "", 0.0) | {"steps": process.clock.steps, "loops": read_loops(stacks)}
    growing = [
        each.stack
        for each in rises_in(record | {"stacks": read_stacks(stacks, {}, ())})
        if each.keeps_growing
    ]
    return {line[2] for stack in growing for line in stack["callers"]} & {
        each.__name__ for each in LEAKING + HEALTHY
    }


@pytest.mark.parametrize("shape", LEAKING)
def test_every_leak_is_found(shape):
    assert [seed for seed in range(40) if flagged(shape, seed) != {shape.__name__}] == []


@pytest.mark.parametrize("shape", HEALTHY)
def test_no_healthy_loop_is_flagged(shape):
    assert [seed for seed in range(40) if flagged(shape, seed)] == []

"""The growth rule with a running loop's steps as its clock, on figures of many shapes."""

import math
import random
import tracemalloc

import pytest

from devmem._diagnostics.trends import Trend


def first_alarm(shape, samples, seed=0):
    rng, trend = random.Random(seed), Trend()
    value = shape(rng)
    for n in range(1, samples + 1):
        if trend.add(0, int(value(n))):
            return n
    return None


def cache_with_hits(keys):
    def shape(rng):
        seen = set()
        return lambda n: seen.add(rng.randrange(keys)) or len(seen) * 1000

    return shape


def queue_length(rng):
    state = [10]
    return lambda n: state.append(min(max(state.pop() + rng.choice((-1, 1)), 0), 20)) or state[0] * 1000


HEALTHY = {
    "flat": lambda rng: lambda n: 1000,
    "warm-up of 10": lambda rng: lambda n: min(n, 10) * 1000,
    "warm-up that levels off": lambda rng: lambda n: 1e9 * (1 - math.exp(-n / 20)),
    "one step": lambda rng: lambda n: 1000 + 10**9 * (n > 35),
    "three steps": lambda rng: lambda n: 1000 * ((n > 10) + (n > 25) + (n > 38)),
    "cache of 32": lambda rng: lambda n: min(n, 32) * 1000,
    "cache of 39": lambda rng: lambda n: min(n, 39) * 1000,
    "cache of 16 with hits": cache_with_hits(16),
    "sawtooth of 7": lambda rng: lambda n: n % 7 * 1000,
    "sawtooth of 20": lambda rng: lambda n: n % 20 * 1000,
    "sawtooth of 36": lambda rng: lambda n: n % 36 * 1000,
    "noise": lambda rng: lambda n: rng.randrange(10**6),
    "heavy-tailed noise": lambda rng: lambda n: 2 ** rng.uniform(10, 30),
    "a wave": lambda rng: lambda n: 1e6 * (2 + math.sin(n / 8)),
    "shrinking": lambda rng: lambda n: 10**7 - n * 1000,
}
LEAKING = {
    "steady": (lambda rng: lambda n: n * 1000, 40),
    "one byte beside a GiB": (lambda rng: lambda n: 2**30 + n, 40),
    "every second step": (lambda rng: lambda n: n // 2 * 1000, 40),
    "speeding up": (lambda rng: lambda n: n * n, 40),
    "after a warm-up": (lambda rng: lambda n: min(n, 6) * 10**6 + n * 10, 40),
    "after a spike": (lambda rng: lambda n: 10**9 * (n < 4) + n * 10, 40),
    "with noise": (lambda rng: lambda n: n * 1000 + rng.randrange(5000), 80),
    "deep in noise": (lambda rng: lambda n: n * 1000 + rng.randrange(10**5), 400),
    "under a sawtooth": (lambda rng: lambda n: n * 100 + n % 10 * 1000, 200),
    "one step in 10": (lambda rng: lambda n: n // 10 * 1000, 100),
    "one step in 50": (lambda rng: lambda n: n // 50 * 1000, 400),
    "one step in 500": (lambda rng: lambda n: n // 500 * 1000, 3000),
    "from step 1000": (lambda rng: lambda n: 5000 + max(n - 1000, 0) * 10, 1040),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_raises_no_alarm(name):
    assert [first_alarm(HEALTHY[name], 1000, seed) for seed in range(8)] == [None] * 8


@pytest.mark.parametrize("name", LEAKING)
def test_a_leak_is_named_in_time(name):
    shape, deadline = LEAKING[name]
    for seed in range(8):
        assert 32 <= (first_alarm(shape, deadline, seed) or 0) <= deadline


@pytest.mark.parametrize(("shape", "most"), [(cache_with_hits(32), 20), (queue_length, 8)])
def test_shapes_that_can_mimic_a_leak_by_chance_seldom_do(shape, most):
    assert sum(first_alarm(shape, 300, seed) is not None for seed in range(100)) <= most


def test_a_long_sawtooth_is_taken_for_a_leak_on_its_first_tooth_only():
    trend = Trend()
    alarms = [n for n in range(1, 2000) if trend.add(0, n % 100)]
    assert alarms and max(alarms) < 100


def test_history_takes_bounded_memory():
    trend = Trend()

    def sample(count):
        for n in range(count):
            trend.add(0, n + 1)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -sample(3000) + sample(12_000) < 60_000
    finally:
        tracemalloc.stop()

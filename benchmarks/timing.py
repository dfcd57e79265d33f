"""Times two pieces of work in turn, so that a busy moment on the machine hits both."""

import time
import timeit


def compare(ours, peers, *, number, repeat=15, names=None, finish=lambda: None):
    """The best seconds per call of each. Either is a callable, or a statement that may use `names`."""
    timers = [timeit.Timer(work, globals=names) for work in (ours, peers)]
    best = [float("inf")] * 2
    for _ in range(repeat + 1):
        for index, timer in enumerate(timers):
            start = time.perf_counter()
            timer.timeit(number)
            finish()
            best[index] = min(best[index], (time.perf_counter() - start) / number)
    return tuple(best)


def best_of(work, finish, repeat=25):
    return min(timeit.repeat(lambda: (work(), finish()), number=1, repeat=repeat))


def seconds(value):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if value >= scale:
            return f"{value / scale:.3g} {unit}"
    return f"{value / 1e-9:.0f} ns"

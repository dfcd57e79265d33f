"""Times two pieces of work in turn, so that a busy moment on the machine hits both."""

import time
import timeit


def median_pair(ours, peers, repeat):
    """Each callable times itself. After a warm-up, the round whose ratio is the median."""
    rounds = [(ours(), peers()) for _ in range(repeat + 1)][1:]
    return sorted(rounds, key=lambda pair: pair[0] / pair[1])[repeat // 2]


def timer(work, number, names=None, finish=lambda: None, clock=time.perf_counter):
    """A callable that gives the seconds per call of `work`: a callable, or a statement that uses `names`."""
    loop = timeit.Timer(work, globals=names)

    def measure():
        start = clock()
        loop.timeit(number)
        finish()
        return (clock() - start) / number

    return measure


def compare(ours, peers, *, number, repeat=41, names=None, finish=lambda: None):
    return median_pair(timer(ours, number, names, finish), timer(peers, number, names, finish), repeat)


def seconds(value):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if value >= scale:
            return f"{value / scale:.3g} {unit}"
    return f"{value / 1e-9:.0f} ns"

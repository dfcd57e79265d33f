"""`Pool(spill=True)` against the same copies made by hand with the library's own arrays."""

import numpy as np

import devmem

from .timing import compare

_RESIDENT = 4


def _out_and_back(peer, nbytes, count):
    """Use `count` buffers in turn, with room for four. Each use downloads one and uploads another."""
    host = np.ones(nbytes, np.uint8)
    arrays = [peer.array(host) if index >= count - _RESIDENT else host.copy() for index in range(count)]

    def by_hand():
        for index in range(count):
            oldest = index - _RESIDENT
            arrays[oldest] = arrays[oldest].get()
            arrays[index] = peer.array(arrays[index])

    with devmem.Pool(limit=_RESIDENT * nbytes, spill=True):
        buffers = [devmem.to_device(host) for _ in range(count)]
        return compare(lambda: [each.data is None for each in buffers], by_hand, number=1, repeat=15)


def _spiller(pool, count, held):
    """Each call allocates a buffer, for which the oldest of `count` is spilled. Handles keep `held` more."""
    pool.limit = (count + held) * 512
    handles = [pool.alloc(512) for _ in range(held)]
    handles += [each.data for each in handles]
    buffers = [pool.alloc(512) for _ in range(count)]
    return lambda: buffers.append(pool.alloc(512)) or handles


def _choosing(count, held):
    with devmem.Pool(spill=True) as many, devmem.Pool(spill=True) as few:
        return compare(_spiller(many, count, held), _spiller(few, 100, 0), number=200, repeat=21)


def rows(peer):
    """Yield ``(work, peer_name, devmem_seconds, peer_seconds)``."""
    for name, nbytes, count in [("16 MiB", 16 << 20, 12), ("1 MiB", 1 << 20, 64), ("64 KiB", 64 << 10, 256)]:
        ours, theirs = _out_and_back(peer, nbytes, count)
        yield f"spill {name} out and back", "the same copies by hand", ours / count, theirs / count
    yield "spill one of 100,000 buffers", "of 100", *_choosing(100_000, 0)
    yield (
        "spill one of 100 buffers, beside 100,000 that handles keep",
        "beside none",
        *_choosing(100, 100_000),
    )
    peer.trim()

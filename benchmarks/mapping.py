"""`map_batches()` against the plain loop of upload, kernel and download, at the same batch size."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import devmem

from .timing import compare

SHAPE = (16 * 1024, 1024)
ROWS = 1024
PEER = "the plain loop"
_DELAY = 0.01  # Seconds for each batch of 4 MiB, which is about 400 MB/s.


class Slow:
    """An array on a slow disk."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        time.sleep(_DELAY)
        return self._array[rows]

    def __setitem__(self, rows, values):
        time.sleep(_DELAY)
        self._array[rows] = values


def _double(array, seconds=0.0):
    """The host waits for `seconds`, as it would for a GPU that computes."""
    if seconds:
        time.sleep(seconds)
    return array * np.float32(2)


def _plain_loop(peer, kernel, source, out, rows, overlap):
    length = source.shape[0]
    for start in range(0, length, rows):
        low = max(start - overlap, 0)
        result = kernel(peer.array(source[low : start + rows + overlap])).get()
        out[start : start + rows] = result[start - low :][:rows]


def _race(peer, source, out, kernel=_double, rows=ROWS, overlap=0, repeat=9):
    def ours():
        devmem.map_batches(lambda batch: kernel(batch.array), source, out, rows=rows, overlap=overlap)

    theirs = partial(_plain_loop, peer, kernel, source, out, rows, overlap)
    return compare(ours, theirs, number=1, repeat=repeat, finish=peer.finish)


def _race_on_files(peer, data, folder):
    source, out = Path(folder, "in.npy"), Path(folder, "out.npy")
    np.save(source, data)

    def ours():
        devmem.map_batches(lambda batch: _double(batch.array), source, out, rows=ROWS, overlap=2)
        out.unlink()

    def theirs():
        written = np.lib.format.open_memmap(out, "w+", data.dtype, data.shape)
        _plain_loop(peer, _double, np.load(source, mmap_mode="r"), written, ROWS, 2)
        out.unlink()

    return compare(ours, theirs, number=1, repeat=9, finish=peer.finish)


def rows(peer):
    """Yield ``(work, peer_name, devmem_seconds, peer_seconds)`` for one pass, mostly over 64 MiB."""
    data = np.random.default_rng(0).random(SHAPE, np.float32)
    out, computing = np.empty_like(data), partial(_double, seconds=_DELAY)
    yield "map_batches, array to array", PEER, *_race(peer, data, out)
    yield "map_batches, array to array, overlap 2", PEER, *_race(peer, data, out, overlap=2)
    yield "map_batches, array to array, 64 KiB batches", PEER, *_race(peer, data, out, rows=16)
    large = np.tile(data, (8, 1))
    yield "map_batches, array to array, 512 MiB", PEER, *_race(peer, large, np.empty_like(large), repeat=3)
    with tempfile.TemporaryDirectory() as folder:
        yield "map_batches, .npy to .npy, overlap 2", f"{PEER} on maps", *_race_on_files(peer, data, folder)
    yield "map_batches, reading as slow as the kernel", PEER, *_race(peer, Slow(data), out, computing)
    yield "map_batches, writing as slow as the kernel", PEER, *_race(peer, data, Slow(out), computing)
    yield "map_batches, both as slow as the kernel", PEER, *_race(peer, Slow(data), Slow(out), computing)
    peer.trim()

"""`batches()` against the loop that slices a source and uploads the slice with the library's own call.

Run it with ``python -m benchmarks.streaming``.
"""

import hashlib
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import devmem

from .peers import PEERS
from .timing import compare, seconds

SHAPE = (16 * 1024, 1024)
ROWS = 1024
PEER = "slice and upload"


def _computation(duration):
    """Work that keeps one core busy for about this long, with the GIL released."""
    sample = bytes(16 << 20)
    (cost, _) = compare(partial(hashlib.sha256, sample), int, number=1, repeat=3)
    return partial(hashlib.sha256, b"1" * int(len(sample) * duration / cost))


def _race(peer, source, sliced, work, rows=ROWS):
    def ours():
        for _ in devmem.batches(source, rows):
            work()

    def theirs():
        array = sliced()
        for start in range(0, len(array), rows):
            batch = peer.array(array[start : start + rows])
            work()
            del batch

    return compare(ours, theirs, number=1, repeat=9, finish=peer.finish)


def _hdf5_rows(peer, data, folder):
    import h5py

    with h5py.File(Path(folder, "data.h5"), "w") as file:
        # Without a chunk cache every pass decompresses, as a pass over a large file does.
        packed = file.create_dataset(
            "data", data=data, chunks=(256, SHAPE[1]), compression="gzip", compression_opts=1, rdcc_nbytes=1
        )
        (read, _) = compare(lambda: packed[:ROWS], int, number=1, repeat=5)
        for name, work in [
            ("waiting as long as a read takes, as for a GPU", partial(time.sleep, read)),
            ("computing on one core as long as a read takes", _computation(read)),
            ("no work", int),
        ]:
            yield f"stream gzip HDF5, {name}", PEER, *_race(peer, packed, lambda: packed, work)


def rows():
    """Yield ``(work, peer_name, devmem_seconds, peer_seconds)`` for one pass over 64 MiB."""
    peer = PEERS[devmem.context().backend]()
    data = np.random.default_rng(0).integers(0, 256, SHAPE).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        if find_spec("h5py"):
            yield from _hdf5_rows(peer, data, folder)
        np.save(path := Path(folder, "data.npy"), data)
        mapped = partial(np.load, path, mmap_mode="r")
        yield "stream a cached .npy, no work", f"{PEER} from a memory map", *_race(peer, path, mapped, int)
        yield "stream an array, no work", PEER, *_race(peer, data, lambda: data, int)
        yield "stream an array in 64 KiB batches, no work", PEER, *_race(peer, data, lambda: data, int, 16)
    peer.trim()


if __name__ == "__main__":
    print(devmem.context().device)
    for work, peer_name, ours, theirs in rows():
        print(f"{work}: {seconds(ours)}; {peer_name}: {seconds(theirs)}; {theirs / ours:.2f} times as fast")

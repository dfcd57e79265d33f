"""Prints every figure of docs/performance.md as Markdown. Name back ends to run only those."""

import os
import sys

import devmem

from . import checks, flags, launches, mapping, speed, spilling, streaming, traces
from .peers import PEERS
from .timing import seconds


def table(*columns):
    print("", row(*columns), row(*["---"] * len(columns)), sep="\n")


def row(*cells):
    return f"| {' | '.join(cells)} |"


def time_rows(peer):
    for benchmark in (*launches.BENCHMARKS, *speed.BENCHMARKS, *checks.BENCHMARKS, *flags.BENCHMARKS):
        yield from benchmark(peer)
    yield from streaming.rows()
    yield from mapping.rows(peer)
    yield from spilling.rows(peer)


def memory_row(peer, trace):
    devmem.trim()
    ours, driver_share = traces.replay_on_devmem(trace())
    try:
        theirs = f"{traces.replay(trace(), peer.allocate, peer.reserved)[0]:.2f}"
    except Exception as error:
        theirs = type(error).__name__
    peer.trim()
    flagged = traces.replay_under_pool_flag(trace(), peer.plain_array)
    return trace.__name__, f"{ours:.2f}", f"{flagged:.2f}", theirs, f"{driver_share:.1%}"


def main(backends):
    if "cuda" in backends:
        from tests import standin

        standin.load_unless_gpu()
    print(f"Python {sys.version.split()[0]}")
    for backend in backends:
        devmem.release_all()
        os.environ["DEVMEM_DEVICE"] = backend
        print(f"\n### {devmem.context().device}")
        peer = PEERS[backend]()
        table("Work", "Peer", "devmem", "Peer", "Ratio")
        for work, name, ours, theirs in time_rows(peer):
            print(row(work, name, seconds(ours), seconds(theirs), f"{ours / theirs:.2f}"), flush=True)
        peer.trim()
        table("Trace", "devmem", "With --pool", peer.pool_name, "Allocations that reach the driver")
        for trace in traces.TRACES:
            print(row(*memory_row(peer, trace)), flush=True)
        del peer


if __name__ == "__main__":
    main(sys.argv[1:] or list(PEERS))

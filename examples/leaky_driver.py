"""Run a simulation whose driver leaks on every call, in bounded memory."""

import os
import sys

import numpy as np

import devmem


def leak(nbytes):
    """Stands for the driver: memory that the simulation has no way to free."""
    vars(sys).setdefault("leaked", []).append(b"1" * nbytes)


def simulate(shot):
    leak(30 << 20)
    with devmem.to_device(np.arange(1000) * shot) as field:
        return field.get().sum(), os.getpid()


with devmem.Workers(max_growth="100MiB") as workers:
    energies, pids = zip(*workers.map(simulate, range(12)), strict=True)

np.testing.assert_array_equal(energies, np.arange(1000).sum() * np.arange(12))
assert len(set(pids)) > 1
print(f"12 shots ran in {len(set(pids))} processes, one after another")

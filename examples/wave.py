"""A wave on a ring-shaped sheet. Views copy the halos, and checkpoints download while the next steps run."""

import numpy as np
from portable import build, new_queue

import devmem

ROWS, COLUMNS, STEPS, EVERY = 96, 128, 100, 20
SOURCE = f"""
// Overwrites the field of the step before with that of the step after. The first and last rows are halos.
KERNEL void leap(GLOBAL const float *now, GLOBAL float *other) {{
    int i = INDEX + {COLUMNS}, column = i % {COLUMNS};
    if (INDEX >= {ROWS * COLUMNS} || column == 0 || column == {COLUMNS - 1}) return;
    float around = now[i - 1] + now[i + 1] + now[i - {COLUMNS}] + now[i + {COLUMNS}];
    other[i] = 2 * now[i] - other[i] + 0.25f * (around - 4 * now[i]);
}}"""


@devmem.scoped
def simulate(start, save):
    leap, copy_queue = build("leap", SOURCE), new_queue()
    now, other = [devmem.to_device(np.pad(start, ((1, 1), (0, 0)))) for _ in range(2)]
    # The steps overwrite both fields, so a checkpoint is downloaded from a copy that they leave alone.
    checkpoint = devmem.alloc(start.shape, start.dtype)
    host = devmem.pinned(start.shape, start.dtype)
    transfer = None
    for step in range(1, STEPS + 1):
        now[0].copy_from(now[-2])
        now[-1].copy_from(now[1])
        leap(ROWS * COLUMNS, now.data, other.data)
        now, other = other, now
        if step % EVERY == 0:
            if transfer is not None:
                save(transfer.wait())
            checkpoint.copy_from(now[1:-1])
            transfer = checkpoint.get_async(out=host, queue=copy_queue)
    save(transfer.wait())


def simulate_with_numpy(start):
    now, before = start, start
    for step in range(1, STEPS + 1):
        around = sum(np.roll(now, shift, axis) for axis in (1, 0) for shift in (1, -1))
        after = before.copy()
        after[:, 1:-1] = (2 * now - before + 0.25 * (around - 4 * now))[:, 1:-1]
        now, before = after, now
        if step % EVERY == 0:
            yield now


y, x = np.ogrid[:ROWS, :COLUMNS]
bump = np.exp(-((y - 8) ** 2 + (x - 64) ** 2) / 20).astype(np.float32)
saved = []
simulate(bump, lambda field: saved.append(field.copy()))

assert np.allclose(saved, list(simulate_with_numpy(bump)), atol=1e-4)
print(f"{len(saved)} checkpoints match NumPy, with {devmem.snapshot().live_bytes} bytes still live")

"""A program that has never heard of devmem, and leaks. Try: devmem run --html report.html find_the_leak.py"""

import functools
import os
from dataclasses import dataclass

import numpy as np

if os.environ.get("DEVMEM_DEVICE", "").startswith("cuda"):
    from cupy import asarray as upload
else:
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(context := cl.create_some_context(interactive=False))
    upload = functools.partial(pyopencl.array.to_device, queue)


@dataclass
class Step:
    number: int
    total: float
    field: object  # The mistake: each record keeps its device array.


medium = upload(np.ones((4096, 4096), np.float32))
history = []
for number in range(200):
    scratch = upload(np.zeros((number % 20 + 1, 1 << 18), np.float32))
    field = upload(np.full((512, 512), number, np.float32))
    history.append(Step(number, field.get().sum(dtype=np.float64), field))

assert [step.total for step in history] == [512 * 512 * number for number in range(200)]
print(f"{len(history)} steps done")

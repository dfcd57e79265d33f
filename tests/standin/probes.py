"""Small ways to set up and look at device memory, shared by the tests of the stand-in."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import Stream

from tests import standin
from tests.support import python

SIZE = 64


def allocate(value=0, size=SIZE):
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    memory.memset(value, size)
    return memory


def pinned(value):
    host = np.frombuffer(cupy.cuda.alloc_pinned_memory(SIZE), np.uint8, SIZE)
    host[:] = value
    return host


def peek(memory):
    """The value that fills `memory` now, read without waiting for any stream."""
    host = np.empty(SIZE, np.uint8)
    memory.copy_to_host_async(host.ctypes.data, SIZE, Stream(non_blocking=True))
    (value,) = set(host)
    return value


def held(stream=None):
    stream = stream or Stream(non_blocking=True)
    standin.hold(stream.ptr)
    return stream


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_python(code):
    """Run `code` in a process that has the stand-in through the `site` folder, and leaves no core file."""
    site = {"PYTHONPATH": str(Path(standin.__file__).with_name("site"))}
    preamble = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    return python("-c", preamble + textwrap.dedent(code), env=site, cwd="/", timeout=60)

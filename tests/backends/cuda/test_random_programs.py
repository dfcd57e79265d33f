"""Seeded programs give the same bytes with devmem's buffers as with CuPy's arrays.

Each is right in plain CuPy: it orders its streams with events. CuPy's run keeps all its memory to the end,
while devmem's closes each buffer as soon as the program is done with it, however much work is still queued.
On the stand-in the kernels compute nothing, so each launch comes with a copy.
"""

import random
from contextlib import contextmanager

import cupy
import numpy as np
import pytest

import devmem
from tests import spinning, standin
from tests.core.pools.test_spilling import push_out
from tests.support import eventually, held

pytestmark = [pytest.mark.only("cuda"), pytest.mark.usefixtures("backend")]

N, STEPS = 512, 120
MIX = cupy.RawKernel(
    """
    extern "C" __global__ void mix(unsigned char *a, const unsigned char *b) {
        a[threadIdx.x] = a[threadIdx.x] * 3 + b[threadIdx.x] + 1;
    }
    """,
    "mix",
)


class Arrays:
    """The operations of a program, in plain CuPy."""

    def __init__(self):
        self.kept = []

    def new(self, host):
        self.kept.append(cupy.empty(N, np.uint8))
        self.set(self.kept[-1], host)
        return self.kept[-1]

    def zeros(self):
        self.kept.append(cupy.zeros(N, np.uint8))
        return self.kept[-1]

    def array(self, memory):
        return memory

    def close(self, memory):
        pass

    @contextmanager
    def pinned(self):
        self.kept.append(np.frombuffer(cupy.cuda.alloc_pinned_memory(N), np.uint8, N))
        yield self.kept[-1]

    def fill(self, memory, start, byte):
        memory[start:].data.memset_async(byte, N - start)

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, N)

    def set(self, memory, host):
        memory.set(host)
        cupy.cuda.get_current_stream().synchronize()

    def set_async(self, memory, host):
        memory.set(host)

    def get(self, memory):
        return memory.get()

    def get_async(self, memory, out):
        memory.get(out=out, blocking=False)


class Buffers:
    new = staticmethod(devmem.to_device)

    def zeros(self):
        return devmem.zeros(N, np.uint8)

    def array(self, memory):
        return memory.array

    def close(self, memory):
        memory.close()

    @contextmanager
    def pinned(self):
        with devmem.pinned(N) as host:
            yield host.array

    def fill(self, memory, start, byte):
        memory[start:].fill(byte)

    def copy(self, target, source):
        target.copy_from(source)

    def set(self, memory, host):
        memory.set(host)

    def set_async(self, memory, host):
        memory.set_async(host)

    def get(self, memory):
        return memory.get()

    def get_async(self, memory, out):
        memory.get_async(out=out)


class SpilledBuffers(Buffers):
    """Before each download and after each close, every idle buffer goes to the host."""

    def __init__(self, pool):
        self.pool = pool

    def get(self, memory):
        push_out(self.pool)
        return super().get(memory)

    def close(self, memory):
        super().close(memory)
        push_out(self.pool)


class Variable:
    def __init__(self, memory):
        self.memory = memory
        self.array = None  # One that was taken earlier, perhaps under another stream.
        self.last_use = cupy.cuda.get_current_stream().record()


class Program:
    def __init__(self, api, seed):
        self.api, self.rng = api, random.Random(seed)
        self.streams = [cupy.cuda.Stream.null, cupy.cuda.Stream()]
        self.streams += [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        self.variables, self.graphs, self.results, self.uploads = [], [], [], []

    def run(self):
        steps = [getattr(self, name) for name in sorted(vars(Program)) if name.startswith("step_")]
        for _ in range(STEPS):
            step = self.rng.choice(steps) if len(self.variables) > 2 else self.step_new
            with self.on(self.rng.choice(self.streams)):
                step()
        for each in self.variables:
            with self.using(each):
                self.results.append(self.api.get(each.memory))
            self.api.close(each.memory)
        cupy.cuda.Device().synchronize()
        return [each.tolist() for each in (*self.results, *map(cupy.asnumpy, self.uploads))]

    @contextmanager
    def on(self, stream):
        if self.rng.random() < 0.6:
            standin.hold(stream.ptr) if standin.loaded() else None
            spinning.spin(stream, 0.0002)
        if self.rng.random() < 0.8:
            with stream:
                yield
        else:
            stream.use()
            yield
            cupy.cuda.Stream.null.use()

    @contextmanager
    def using(self, *variables):
        stream = cupy.cuda.get_current_stream()
        for each in variables:
            stream.wait_event(each.last_use)
        yield
        for each in variables:
            each.last_use = stream.record()

    def bytes(self):
        return np.frombuffer(self.rng.randbytes(N), np.uint8)

    def launch(self, *variables):
        a, b = [self.api.array(each.memory) if each.array is None else each.array for each in variables]
        MIX((1,), (N,), (a, b))
        start = self.rng.randrange(N // 2)
        a[start:].data.copy_from_device_async(b.data, N // 2)

    def step_new(self):
        self.variables.append(
            Variable(self.api.zeros() if self.rng.random() < 0.5 else self.api.new(self.bytes()))
        )

    def step_close(self):
        closed = self.variables.pop(self.rng.randrange(len(self.variables)))
        self.api.close(closed.memory)
        closed.array = None

    def step_launch_and_close(self):
        with self.using(*(pair := self.rng.sample(self.variables, 2))):
            self.launch(*pair)
        self.variables.remove(pair[0])
        closed, pair[0].memory = pair[0].memory, None
        with self.on(self.rng.choice(self.streams)):
            self.api.close(closed)
            pair[0].array = None

    def step_keep_or_drop_an_array(self):
        each = self.rng.choice(self.variables)
        each.array = self.api.array(each.memory) if self.rng.random() < 0.8 else None

    def step_launch(self):
        with self.using(*(pair := self.rng.sample(self.variables, 2))):
            self.launch(*pair)

    def step_fill(self):
        with self.using(each := self.rng.choice(self.variables)):
            self.api.fill(each.memory, self.rng.randrange(N), self.rng.randrange(256))

    def step_copy(self):
        with self.using(*(pair := self.rng.sample(self.variables, 2))):
            self.api.copy(pair[0].memory, pair[1].memory)

    def step_set(self):
        with self.using(each := self.rng.choice(self.variables)):
            self.api.set(each.memory, self.bytes())

    def step_set_async(self):
        with self.using(each := self.rng.choice(self.variables)), self.api.pinned() as host:
            host[:] = self.bytes()
            self.api.set_async(each.memory, host)

    def step_upload_on_a_stream_that_is_not_current(self):
        self.uploads.append(cupy.empty(N, np.uint8))
        with self.api.pinned() as host:
            host[:] = self.bytes()
            self.uploads[-1].set(host, stream=self.rng.choice(self.streams))

    def step_get(self):
        with self.using(each := self.rng.choice(self.variables)):
            self.results.append(self.api.get(each.memory))

    def step_get_async(self):
        self.results.append(out := np.zeros(N, np.uint8))
        with self.using(each := self.rng.choice(self.variables)):
            self.api.get_async(each.memory, out)
        if self.rng.random() < 0.5:
            cupy.cuda.get_current_stream().synchronize()
            self.results.append(out.copy())

    def step_capture(self):
        pair = self.rng.sample(self.variables, 2)
        for each in pair:
            self.api.array(each.memory)  # A spilled buffer cannot come back during a capture.
        with self.rng.choice(self.streams[1:]) as stream:
            stream.begin_capture()
            if self.rng.random() < 0.5:
                self.api.fill(pair[1].memory, self.rng.randrange(N), self.rng.randrange(256))
            self.launch(*pair)
            self.graphs.append((stream.end_capture(), pair))

    def step_replay(self):
        if self.graphs:
            graph, pair = self.graphs[chosen := self.rng.randrange(len(self.graphs))]
            with self.using(*pair):
                graph.launch()
            if self.rng.random() < 0.3:
                del self.graphs[chosen]

    def step_replace_a_stream(self):
        self.streams[-1] = cupy.cuda.Stream(non_blocking=True)


def differing_seeds(seeds, buffers):
    MIX((1,), (N,), (cupy.empty(N, np.uint8),) * 2)  # Kernels are loaded before any capture.
    spinning.prepare()
    return [seed for seed in seeds if Program(buffers, seed).run() != Program(Arrays(), seed).run()]


@pytest.mark.parametrize("group", range(4))
def test_buffers_give_the_bytes_that_arrays_give(group, soak):
    assert differing_seeds(range(group, 4000 if soak else 160, 4), Buffers()) == []
    assert eventually(lambda: held() == (0, 0))


def test_spilled_buffers_give_them_too(soak):
    with devmem.Pool(spill=True) as pool:
        assert differing_seeds(range(1000 if soak else 30), SpilledBuffers(pool)) == []
    assert eventually(lambda: held() == (0, 0))

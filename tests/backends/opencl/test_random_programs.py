"""Random programs on several queues, which order their work by events and so are right with plain buffers.

User events hold work back for as long as the program can go on without it. So a wait that devmem adds wrongly
shows as a hang, and one that it leaves out as wrong bytes.
"""

import faulthandler
import functools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devmem
from devmem._core.pools import spilling
from tests.rigs import flush

pytestmark = pytest.mark.only("opencl")

SOURCE = (
    "kernel void blend(global uint *x, global uint *y) { int i = get_global_id(0); x[i] = 31 * x[i] + y[i]; }"
)
COUNTS = (256, 300, 384, 512, 1000)  # Close enough for one cached buffer to serve several.


class Plain:
    """The memory of a program that knows nothing of devmem."""

    def __init__(self, queue, host):
        self.data = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host)

    def get(self, queue, count, wait_for):
        host = np.empty(count, np.uint32)
        cl.enqueue_copy(queue, host, self.data, wait_for=wait_for, is_blocking=False).wait()
        return host

    def close(self):
        self.data.release()


class PlainArray(Plain):
    def __init__(self, queue, host):
        self.data = cl_array.empty(queue, host.shape, host.dtype).data
        cl.enqueue_copy(cl.CommandQueue(queue.context), self.data, host)


class Ported:
    """The same program with devmem's buffers. `get()` is given no queue and no events."""

    def __init__(self, queue, host):
        self.buffer = devmem.to_device(host)

    @property
    def data(self):
        return self.buffer.data

    def get(self, queue, count, wait_for):
        return self.buffer.get()

    def close(self):
        self.buffer.close()


class Value:
    """A buffer, what it will hold once its work is done, and that work."""

    def __init__(self, memory, expected):
        self.memory, self.expected = memory, expected
        self.events, self.gates = [], set()


class Program:
    def __init__(self, seed, kind, queues):
        self.rng, self.kind, self.queues = random.Random(seed), kind, queues
        self.context = queues[0].context
        self.kernel = cl.Kernel(built(self.context), "blend")
        self.values, self.results, self.open_gates = [], [], []
        self.gates_on = [set() for _ in queues]  # Those that later work on each queue would be behind.

    def make(self):
        host = np.random.default_rng(self.rng.getrandbits(32)).integers(
            0, 99, self.rng.choice(COUNTS), np.uint32
        )
        self.values.append(Value(self.kind(self.rng.choice(self.queues), host), host))

    def close(self):
        self.values.pop(self.rng.randrange(len(self.values))).memory.close()

    def enqueue(self, command, *used):
        number = self.rng.randrange(len(self.queues))
        wait_for = [event for value in used for event in value.events]
        gates = self.gates_on[number].union(*[value.gates for value in used])
        if self.rng.random() < 0.25:
            self.open_gates.append(cl.UserEvent(self.context))
            wait_for.append(self.open_gates[-1])
            gates.add(self.open_gates[-1])
        event = command(self.queues[number], wait_for)
        flush(self.queues[number])
        # A driver may run an out-of-order queue in order.
        if not (is_unordered(self.queues[number]) and "Portable" in self.context.devices[0].platform.name):
            self.gates_on[number] = gates
        for value in used:
            value.events, value.gates = [event], gates

    def launch(self):
        x, y = self.rng.sample(self.values, 2)
        count = min(x.expected.size, y.expected.size)
        x.expected[:count] = 31 * x.expected[:count] + y.expected[:count]
        self.enqueue(
            lambda q, w: self.kernel(q, (count,), None, x.memory.data, y.memory.data, wait_for=w), x, y
        )

    def copy(self):
        x, y = self.rng.sample(self.values, 2)
        shared = y.expected[: x.expected.size]
        x.expected[: shared.size] = shared
        self.enqueue(
            lambda q, w: cl.enqueue_copy(
                q, x.memory.data, y.memory.data, byte_count=shared.nbytes, wait_for=w
            ),
            x,
            y,
        )

    def fill(self):
        x, value = self.rng.choice(self.values), np.uint32(self.rng.getrandbits(32))
        x.expected[8:200] = value
        self.enqueue(lambda q, w: cl.enqueue_fill_buffer(q, x.memory.data, value, 32, 768, wait_for=w), x)

    def open(self, gates):
        for gate in [each for each in self.open_gates if each in gates]:
            gate.set_status(cl.command_execution_status.COMPLETE)
            self.open_gates.remove(gate)

    def open_one(self):
        self.open(self.rng.sample(self.open_gates, min(len(self.open_gates), 1)))

    def check(self, value=None):
        value = value or self.rng.choice(self.values)
        self.open(value.gates | self.gates_on[0])  # `get()` runs on the first queue.
        seen = value.memory.get(cl.CommandQueue(self.context), value.expected.size, value.events)
        assert (seen == value.expected).all()
        self.results.append(seen.tobytes())

    def run(self, steps):
        actions = [
            self.make,
            self.close,
            self.launch,
            self.launch,
            self.copy,
            self.fill,
            self.open_one,
            self.check,
        ]
        try:
            for _ in range(steps):
                self.make() if len(self.values) < 3 else self.rng.choice(actions)()
            for value in self.values:
                self.check(value)
        finally:
            self.open(list(self.open_gates))
            for queue in self.queues:
                queue.finish()
            for value in self.values:
                value.memory.close()
        return self.results


@functools.cache
def built(context):
    return cl.Program(context, SOURCE).build()


def is_unordered(queue):
    return bool(queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)


@pytest.fixture(scope="module")
def context():
    yield cl.Context([cl.get_platforms()[0].get_devices()[0]])
    built.cache_clear()
    devmem.release_all()


@contextmanager
def spilling_all_the_time():
    """A pool whose idle buffers another thread keeps moving to the host."""
    stop = threading.Event()
    with devmem.Pool(spill=True) as pool, ThreadPoolExecutor(1) as thread:

        def spill():
            spilled = 0
            while not stop.wait(1e-4):
                spilled += spilling.spill(pool._inner, 1 << 30)
            return spilled

        spiller = thread.submit(spill)
        try:
            yield
        finally:
            stop.set()
        assert spiller.result() > 0


MODES = {
    "buffers": (Ported, []),
    "spilled buffers": (Ported, [spilling_all_the_time]),
    "sanitized buffers": (Ported, [devmem.sanitize]),
    "--pool": (PlainArray, [lambda: devmem.install(pool=True)]),
    "--sanitize": (Plain, [devmem.install, devmem.sanitize]),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("orders", ["i", "iii", "o", "oio"], ids="{} (in or out of order)".format)
def test_a_right_program_gives_the_same_bytes_and_does_not_hang(context, orders, mode, soak):
    unordered = (
        context.devices[0].queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    if "o" in orders and not unordered:
        pytest.skip("this driver has no out-of-order queues")
    kind, settings = MODES[mode]
    is_slow = {devmem.sanitize, spilling_all_the_time} & set(settings)  # Both wait a moment for user events.
    for seed in range((10 if soak else 1) * (2 if is_slow else 12)):
        queues = [cl.CommandQueue(context, properties=unordered if each == "o" else 0) for each in orders]
        # A hang in the driver is out of a signal's reach.
        faulthandler.dump_traceback_later(100, exit=True, file=sys.__stderr__)
        try:
            expected = Program(seed, Plain, queues).run(200)
            with ExitStack() as stack:
                stack.enter_context(devmem.context(queues[0]))
                for setting in settings:
                    stack.enter_context(setting())
                assert Program(seed, kind, queues).run(200) == expected
        finally:
            faulthandler.cancel_dump_traceback_later()
        assert devmem.release_all().live_bytes == 0

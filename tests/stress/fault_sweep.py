"""Makes the nth driver call fail, for every n, in each public operation. Run by test_faults.py."""

import ctypes
import gc
import itertools
import logging
import os
import sys
import warnings

import numpy as np

import devmem
from tests import standin
from tests.rigs import RIGS
from tests.support import MiB

HOST = np.arange(1000, dtype=np.float32)


class CudaFaults:
    codes = (999, 2)
    arm = staticmethod(standin.fail_after)
    pending = staticmethod(standin.fault_pending)

    def held(self):
        assert standin.counters().bad_frees == 0
        return sum(standin.counters().used) + standin.counters().pinned_bytes


class OpenCLFaults:
    codes = (-30, -5)

    def __init__(self):
        self._library = ctypes.CDLL(os.environ["LD_PRELOAD"])
        self._countdown = ctypes.c_long.in_dll(self._library, "calls_until_fault")

    def arm(self, n, code=0):
        self._countdown.value, ctypes.c_int.in_dll(self._library, "fault_code").value = n, code

    def pending(self):
        return self._countdown.value > 0

    def held(self):
        return ctypes.c_long.in_dll(self._library, "memory_references").value


def in_a_tight_pool(buf, other):
    with devmem.Pool(limit="4MiB"):
        devmem.zeros(3 * MiB, np.uint8, queue=other).close()
        devmem.zeros(4 * MiB, np.uint8)


def across_queues(buf, other):
    with devmem.alloc(HOST.shape, HOST.dtype, queue=other) as copy:
        copy.copy_from(buf)
        assert (copy.get() == HOST).all()


def through_views(buf, other):
    with devmem.to_device(HOST) as copy:
        copy[1:].copy_from(copy[:-1])
        copy[:1].fill(7)
        assert copy[128:].data is not None and (copy.get()[1:] == HOST[:-1]).all()


def transfers_in_flight(buf, other):
    with devmem.pinned(HOST.shape, HOST.dtype) as host, devmem.alloc(HOST.shape, HOST.dtype) as copy:
        buf.get_async(out=host, queue=other).wait()
        copy.set_async(host, queue=other)
        transfer = copy.get_async()
        buf.set_async(HOST, queue=other)
    assert (transfer.wait() == HOST).all()


def used_objects(buf, other):
    with devmem.scope():
        devmem.use(devmem.Pool()).zeros(MiB, np.uint8)
        devmem.use(devmem.pinned(MiB))


def spilling(buf, other):
    """Whichever copy fails, each buffer's bytes stay whole, on one side or the other."""
    with devmem.Pool(limit=2 * HOST.nbytes + 512, spill=True), devmem.scope():
        history = []
        try:
            history.append(devmem.to_device(HOST, queue=other))
            history.append(devmem.to_device(HOST))
            history.append(devmem.to_device(HOST))
            assert history[0].data is not None
            devmem.alloc(2 * HOST.nbytes).close()
        except Exception:
            assert all((each.get() == HOST).all() for each in history)
            assert all((each.array.get() == HOST).all() for each in history)
            raise


def mapping(buf, other):
    assert (devmem.map_batches(lambda batch: batch.array, HOST, rows=600, overlap=1) == HOST).all()


def reopen(buf, other):
    devmem.release_all()
    devmem.zeros(8, np.uint8).close()


OPERATIONS = {
    "alloc": lambda buf, other: devmem.alloc(8 * MiB),
    "zeros": lambda buf, other: devmem.zeros(MiB, np.uint8, queue=other),
    "to_device": lambda buf, other: devmem.to_device(HOST),
    "set and get": lambda buf, other: (buf.used_on(other), buf.set(HOST), buf.get()),
    "fill": lambda buf, other: devmem.alloc(20_000, "S3").fill(b"abc"),
    "copy_from": across_queues,
    "to another device": lambda buf, other: (
        devmem.context(f"{sys.argv[1]}:1").zeros(1000, "f4").copy_from(buf)
    ),
    "data and array": lambda buf, other: (devmem.alloc(MiB, queue=other).data, devmem.alloc(64).array),
    "close": lambda buf, other: (buf.used_on(other), buf.close(), devmem.alloc(MiB)),
    "allocator": lambda buf, other: devmem.context().pool.allocator(MiB),
    "views": through_views,
    "from an array": lambda buf, other: devmem.to_device(buf.array[1:]),
    "pinned": lambda buf, other: (devmem.pinned(MiB).close(), devmem.trim()),
    "transfers in flight": transfers_in_flight,
    "use": used_objects,
    "a full pool": in_a_tight_pool,
    "trim": lambda buf, other: (devmem.zeros(MiB, np.uint8).close(), devmem.trim()),
    "synchronize": lambda buf, other: buf.context.synchronize(),
    "batches": lambda buf, other: [batch.get() for batch in devmem.batches(HOST, 400)],
    "map_batches": mapping,
    "spilling": spilling,
    "release_all": reopen,
}


def attempt(faults, rig, operation, n, code):
    """Returns whether the fault fired."""
    with devmem.scope():
        buf, other = devmem.to_device(HOST), rig.queue()
        faults.arm(n, code)
        try:
            operation(buf, other)
        except devmem.OutOfMemoryError:
            pass
        except Exception as error:
            assert type(error).__module__.startswith(("pyopencl", "cupy")) and str(error), repr(error)
        fired = not faults.pending()
        faults.arm(0)
        assert buf.closed or (buf.get() == HOST).all()
        assert (devmem.to_device(HOST).get() == HOST).all()
    devmem.context().synchronize()
    now = devmem.snapshot()
    assert (now.live_bytes, now.retained_bytes) == (0, 0), now
    return fired


def main():
    logging.disable()
    warnings.simplefilter("ignore")
    sys.unraisablehook = lambda event: print("unraisable:", event.object, event.exc_value, file=sys.stderr)
    faults, rig = CudaFaults() if sys.argv[1] == "cuda" else OpenCLFaults(), RIGS[sys.argv[1]]()
    gc.freeze()
    total = 0
    for (name, operation), code in itertools.product(OPERATIONS.items(), faults.codes):
        for n in itertools.count(1):
            print(name, code, n, flush=True)
            fired = attempt(faults, rig, operation, n, code)
            devmem.release_all()
            assert devmem.snapshot().reserved_bytes == devmem.snapshot().pinned_bytes == faults.held() == 0
            if not fired:
                break
            total += 1
        assert n > 1, "the operation made no driver call"
    print("faults:", total)


if __name__ == "__main__":
    main()

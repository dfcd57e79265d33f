"""What the contract suite needs from each back end, done with the library alone and not through devmem."""

import ctypes
import functools
from contextlib import nullcontext

import numpy as np
import pytest

import devmem
from tests import standin
from tests.support import WINDOWS, resident


def flush(queue):
    """Start an OpenCL queue's work. Oclgrind would run all of it here, and so wait for its user events."""
    if queue.device.platform.name != "Oclgrind":
        queue.flush()


class OpenCLRig:
    name = "opencl"
    arrays_retain = False

    def __init__(self):
        import pyopencl

        self.cl = pyopencl
        self._holds = []
        self._contexts = []
        self._watchable = type("Queue", (pyopencl.CommandQueue,), {})

    def queue(self, unordered=False):
        flags = self.cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE if unordered else 0
        if flags & ~devmem.context().queue.device.queue_properties:
            pytest.skip("this driver has no out-of-order queues")
        return self.cl.CommandQueue(devmem.context().handle, properties=flags)

    def watchable_queue(self):
        """One that takes a weak reference."""
        return self._watchable(devmem.context().handle)

    def current(self, queue):
        return nullcontext()

    def foreign_queue(self):
        # On Intel's runtime a queue does not keep its context usable.
        self._contexts.append(self.cl.Context(devmem.context().handle.devices))
        return self.cl.CommandQueue(self._contexts[-1])

    def write_late(self, queue, handle, byte, nbytes, *, until_released=True):
        """Queue a fill that does not start before the returned function is called."""
        event = self.cl.UserEvent(queue.context)
        self.cl.enqueue_fill_buffer(queue, handle, np.uint8(byte), 0, nbytes, wait_for=[event])
        flush(queue)
        self._holds.append(event)
        return lambda: self._release(event)

    def _release(self, event):
        if event in self._holds:
            self._holds.remove(event)
            event.set_status(self.cl.command_execution_status.COMPLETE)

    def write(self, queue, handle, byte, nbytes):
        self.cl.enqueue_fill_buffer(queue, handle, np.uint8(byte), 0, nbytes)

    def read(self, queue, handle, nbytes):
        host = np.empty(nbytes, np.uint8)
        self.cl.enqueue_copy(queue, host, handle)
        return host

    def finish(self, queue):
        queue.finish()

    def place(self, handle):
        """The driver allocation that a handle is in, and its offset there."""
        return handle.int_ptr, 0

    def library_array(self, allocator, nbytes):
        import pyopencl.array

        return pyopencl.array.empty(devmem.context().queue, nbytes, np.uint8, allocator=allocator)

    def upload(self, host, queue=None):
        """One of the library's own arrays, in memory that is not devmem's."""
        import pyopencl.array

        return pyopencl.array.to_device(queue or devmem.context().queue, host)

    def library_memory_error(self):
        return self.cl.MemoryError

    def driver_bytes(self):
        if not WINDOWS:
            ctypes.CDLL(None).malloc_trim(0)  # Or PoCL may be given free pages that are resident already.
        return resident()

    def close(self):
        for event in list(self._holds):
            self._release(event)
        self._contexts.clear()


class CudaRig:
    name = "cuda"
    arrays_retain = True

    def __init__(self):
        import cupy

        from tests import spinning

        self.cupy = cupy
        self._spin, self._releases = spinning.spin, []
        if not standin.loaded():
            spinning.prepare()
        self._bad_frees = standin.counters().bad_frees if standin.loaded() else 0

    def queue(self, unordered=False):
        return self.cupy.cuda.Stream.ptds if unordered else self.cupy.cuda.Stream(non_blocking=True)

    watchable_queue = queue

    def current(self, queue):
        """Make `queue` CuPy's current stream, which would otherwise count as a second queue."""
        return queue

    def foreign_queue(self):
        if self.cupy.cuda.runtime.getDeviceCount() < 2:
            pytest.skip("needs a second GPU")
        with self.cupy.cuda.Device(1):
            return self.cupy.cuda.Stream()

    def write_late(self, queue, handle, byte, nbytes, *, until_released=False):
        """Queue a fill that starts when the returned function is called, or when something waits for it.

        A real GPU cannot tell the second, and so starts it after 0.3 s. A test that asserts that it has not
        run yet must pass `until_released`, and must not wait for it.
        """
        pointer = queue.ptr
        if standin.loaded():
            standin.hold(pointer)
            release = functools.partial(standin.release, pointer)
        else:
            release = self._spin(queue, 20 if until_released else 0.3)
            self._releases.append(release)
        handle.memset_async(byte, nbytes, queue)
        return release

    def write(self, queue, handle, byte, nbytes):
        handle.memset_async(byte, nbytes, queue)

    def read(self, queue, handle, nbytes):
        host = np.empty(nbytes, np.uint8)
        handle.copy_to_host_async(host.ctypes.data, nbytes, queue)
        queue.synchronize()
        return host

    def finish(self, queue):
        queue.synchronize()

    def place(self, handle):
        return 0, handle.ptr

    def library_array(self, allocator, nbytes):
        with self.cupy.cuda.using_allocator(allocator):
            return self.cupy.empty(nbytes, np.uint8)

    def upload(self, host, queue=None):
        with queue or nullcontext():
            return self.cupy.asarray(host)

    def library_memory_error(self):
        return self.cupy.cuda.memory.OutOfMemoryError

    def driver_bytes(self):
        if standin.loaded():
            return sum(standin.counters().used)
        free, total = self.cupy.cuda.Device().mem_info
        return total - free

    def close(self):
        for release in self._releases:
            release()
        self.cupy.cuda.runtime.deviceSynchronize()
        if standin.loaded():
            assert standin.counters().bad_frees == self._bad_frees


RIGS = {"opencl": OpenCLRig, "cuda": CudaRig}

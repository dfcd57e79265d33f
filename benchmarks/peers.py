"""Each library's own way to do what devmem does."""

import numpy as np

import devmem


class OpenCL:
    pool_name = "PyOpenCL's MemoryPool"
    alloc_and_free = "pool.allocate(4096).release()"

    def __init__(self):
        import pyopencl
        import pyopencl.array
        import pyopencl.tools

        self.cl = pyopencl
        self.queue = devmem.context().queue
        self.pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.queue))
        self.allocate = self.pool.allocate
        self.dot = pyopencl.array.dot
        self.finish = self.queue.finish
        self.trim = self.pool.free_held

    def new_queue(self):
        return self.cl.CommandQueue(self.queue.context)

    def reserved(self):
        return self.pool.managed_bytes

    def plain_array(self, nbytes):
        return self.cl.array.empty(self.queue, nbytes, np.uint8)

    def array(self, host):
        return self.cl.array.to_device(self.queue, host, allocator=self.pool)

    def download(self, array, out):
        array.get(ary=out)

    def upload_async(self, array, host):
        self.cl.enqueue_copy(self.queue, array.data, host, is_blocking=False).wait()

    def download_async(self, array, host):
        self.cl.enqueue_copy(self.queue, host, array.data, is_blocking=False).wait()

    def touch_unpooled(self, nbytes):
        buffer = self.cl.Buffer(self.queue.context, self.cl.mem_flags.READ_WRITE, nbytes)
        self.cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(1), 0, nbytes).wait()
        buffer.release()


class Cuda:
    pool_name = "CuPy's MemoryPool"
    alloc_and_free = "pool.malloc(4096)"

    def __init__(self):
        import cupy

        self.cupy = cupy
        self.pool = cupy.get_default_memory_pool()
        self.allocate = self.pool.malloc
        self.reserved = self.pool.total_bytes
        self.array = cupy.asarray
        self.finish = cupy.cuda.Device().synchronize
        self.trim = self.pool.free_all_blocks

    def new_queue(self):
        return self.cupy.cuda.Stream()

    def plain_array(self, nbytes):
        return self.cupy.empty(nbytes, np.uint8)

    def dot(self, a, b):
        return (a * b).sum()

    def download(self, array, out):
        array.get(out=out)

    def upload_async(self, array, host):
        array.data.copy_from_host_async(host.ctypes.data, host.nbytes)
        self.cupy.cuda.get_current_stream().synchronize()

    def download_async(self, array, host):
        array.data.copy_to_host_async(host.ctypes.data, host.nbytes)
        self.cupy.cuda.get_current_stream().synchronize()

    def touch_unpooled(self, nbytes):
        pointer = self.cupy.cuda.MemoryPointer(self.cupy.cuda.Memory(nbytes), 0)
        pointer.memset_async(1, nbytes)
        self.finish()


PEERS = {"opencl": OpenCL, "cuda": Cuda}

"""Builds one kernel source for either back end, so that the other examples stay short."""

import devmem

OPENCL = "#define KERNEL kernel\n#define GLOBAL global\n#define INDEX ((int)get_global_id(0))\n"
CUDA = """#define KERNEL extern "C" __global__
#define GLOBAL
#define INDEX ((int)(blockIdx.x * 64 + threadIdx.x))
"""


def build(name, source):
    """A function `launch(count, *arguments)` that runs at least `count` work items."""
    context = devmem.context()
    if context.backend == "cuda":
        import cupy

        kernel = cupy.RawKernel(CUDA + source, name)
        return lambda count, *arguments: kernel((-(-count // 64),), (64,), arguments)
    import pyopencl

    kernel = pyopencl.Kernel(pyopencl.Program(context.handle, OPENCL + source).build(), name)
    return lambda count, *arguments: kernel(context.queue, (count,), None, *arguments)


def new_queue():
    """A second queue or stream, whose work can overlap that of the default one."""
    context = devmem.context()
    if context.backend == "cuda":
        import cupy

        return cupy.cuda.Stream(non_blocking=True)
    import pyopencl

    return pyopencl.CommandQueue(context.handle)

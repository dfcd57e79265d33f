/* What a library compiled with nvcc, such as PyTorch, calls besides the runtime's everyday functions.
 *
 * Such a library also loads NVIDIA's own runtime. Whatever the stand-in lacks goes there and fails for
 * want of a driver, except for calls that need none, such as cudaGetErrorString. */
#include "standin.h"

#include <dlfcn.h>

/* `kernel<<<...>>>()` puts its configuration aside, and the stub that nvcc wrote for it picks that up. */
static __thread struct {
    dim3 grid;
    dim3 block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configuration = (typeof(configuration)){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub) {
    *kernel = (cudaKernel_t)stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
    return launch_kernel(stream);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return launch_kernel(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *stub, void **arguments) {
    return launch_kernel(launch->stream);
}

static CUresult unsupported(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* PyTorch asks for a long list of driver functions at once, and insists on getting every one. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name);
    dlclose(self);
    if (*function == NULL)
        *function = unsupported;
    if (result != NULL)
        *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

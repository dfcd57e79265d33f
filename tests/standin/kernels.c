/* The driver calls through which CuPy loads and launches kernels. A launch is counted and takes its
 * place in its stream, but computes nothing.
 *
 * The driver and the runtime give the same numbers to the errors that can arise here. */
#include "standin.h"

/* Modules and functions have no state, but their handles must not be null. */
static char placeholder;

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_INVALID_HANDLE ? "CUDA_ERROR_INVALID_HANDLE" : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "reported by the CUDA stand-in";
    return CUDA_SUCCESS;
}

/* A context handle is its device's number plus one, because null means no context. */
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)(uintptr_t)(current_device + 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)&placeholder;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)&placeholder;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS_PER_BLOCK : 0;
    return CUDA_SUCCESS;
}

static cudaError_t launch(cudaStream_t handle) {
    ENTER(PLAIN);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    /* Unlike a copy, a kernel can go only to a stream of the current device. */
    if (stream->device != current_device)
        return cudaErrorInvalidResourceHandle;
    counters.launches++;
    submit(stream, NULL, NULL);
    return cudaSuccess;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    return (CUresult)launch(stream);
}

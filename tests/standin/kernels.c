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

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!has_context())
        return CUDA_ERROR_INVALID_CONTEXT;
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

static cudaError_t submit_kernel(Stream *stream, const void *nothing) {
    counters.launches++;
    submit(stream, NULL, NULL);
    return cudaSuccess;
}

cudaError_t launch_kernel(cudaStream_t handle) {
    ENTER(PLAIN);
    Stream *stream;
    TRY(use_stream(handle, &stream));
    /* Unlike a copy, a kernel can go only to a stream of the current device. */
    if (stream->device != current_device())
        return fail(cudaErrorInvalidResourceHandle);
    return stream->capture ? capture_work(stream, submit_kernel, NULL, 0) : submit_kernel(stream, NULL);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    /* Unlike the runtime, the driver binds no context by itself, and keeps no last error. */
    if (!has_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    cudaError_t before = last_error;
    cudaError_t status = launch_kernel(stream);
    last_error = before;
    return (CUresult)status;
}

/* NVIDIA's own libraries, such as NVRTC, ask any driver that they find for its private functions. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

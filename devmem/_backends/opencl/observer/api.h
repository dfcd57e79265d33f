// The part of the OpenCL API that the observer uses. It is declared here so that building devmem needs no
// OpenCL headers, and loading it needs no OpenCL library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace observer {

using cl_int = int32_t;
using cl_uint = uint32_t;
using cl_bool = cl_uint;
using cl_flags = uint64_t;
using cl_platform = struct Platform_ *;
using cl_device = struct Device_ *;
using cl_context = struct Context_ *;
using cl_queue = struct Queue_ *;
using cl_mem = struct Mem_ *;
using cl_program = struct Program_ *;
using cl_kernel = struct Kernel_ *;
using cl_event = struct Event_ *;
using Sizes = const size_t *;  // An origin, a region or a work size.

struct cl_buffer_region {
    size_t origin, size;
};

struct cl_image_desc {
    cl_uint type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    cl_uint mip_levels, samples;
    cl_mem parent;
};

enum : cl_int {
    CL_SUCCESS = 0,
    CL_COMPLETE = 0,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_RESOURCES = -5,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_INVALID_VALUE = -30,
    CL_INVALID_CONTEXT = -34,
    CL_INVALID_MEM_OBJECT = -38,
    CL_INVALID_OPERATION = -59,
    CL_INVALID_BUFFER_SIZE = -61,
};

enum : cl_uint {
    CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_PLATFORM = 0x1031,
    CL_CONTEXT_DEVICES = 0x1081,
    CL_QUEUE_CONTEXT = 0x1090,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_MEM_FLAGS = 0x1101,
    CL_MEM_SIZE = 0x1102,
    CL_MEM_REFERENCE_COUNT = 0x1105,
    CL_MEM_CONTEXT = 0x1106,
    CL_MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    CL_MEM_OFFSET = 0x1108,
    CL_IMAGE_ELEMENT_SIZE = 0x1111,
    CL_IMAGE_BUFFER = 0x1118,
    CL_KERNEL_REFERENCE_COUNT = 0x1192,
    CL_KERNEL_CONTEXT = 0x1193,
    CL_KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196,
    CL_KERNEL_ARG_ADDRESS_PRIVATE = 0x119E,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    CL_BUFFER_CREATE_TYPE_REGION = 0x1220,
};

enum : cl_flags {
    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_ALL = 0xFFFFFFFF,
    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1 << 0,
    CL_MAP_READ = 1 << 0,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MEM_DEVICE_ACCESS = 7,  // Read-write, write-only and read-only.
    CL_MEM_USE_HOST_PTR = 1 << 3,
    CL_MEM_COPY_HOST_PTR = 1 << 5,
    CL_MEM_HOST_ACCESS = 7 << 7,  // The host may only write, only read, or do neither.
};

using ContextCallback = void (*)(const char *, const void *, size_t, void *);
using SVMFreeCallback = void (*)(cl_queue, cl_uint, void **, void *);

// The last three parameters of every command, and the same as arguments.
#define EVENTS cl_uint wait_count, const cl_event *wait_list, cl_event *event
#define WAITS wait_count, wait_list, event
// The last three of every query.
#define ANSWER size_t room, void *value, size_t *needed

// The functions that get a hook, each with its result and its parameters.
#define HOOKED_FUNCTIONS(X)                                                                                  \
    X(cl_context, clCreateContext, const intptr_t *, cl_uint, const cl_device *, ContextCallback, void *,    \
      cl_int *)                                                                                              \
    X(cl_context, clCreateContextFromType, const intptr_t *, cl_flags, ContextCallback, void *, cl_int *)    \
    X(cl_int, clRetainContext, cl_context)                                                                   \
    X(cl_int, clReleaseContext, cl_context)                                                                  \
    X(cl_queue, clCreateCommandQueue, cl_context, cl_device, cl_flags, cl_int *)                             \
    X(cl_queue, clCreateCommandQueueWithProperties, cl_context, cl_device, const cl_flags *, cl_int *)       \
    X(cl_int, clRetainCommandQueue, cl_queue)                                                                \
    X(cl_int, clFinish, cl_queue)                                                                            \
    X(cl_int, clReleaseCommandQueue, cl_queue)                                                               \
    X(cl_event, clCreateUserEvent, cl_context, cl_int *)                                                     \
    X(cl_int, clSetUserEventStatus, cl_event, cl_int)                                                        \
    X(cl_int, clRetainEvent, cl_event)                                                                       \
    X(cl_int, clReleaseEvent, cl_event)                                                                      \
    X(cl_mem, clCreateBuffer, cl_context, cl_flags, size_t, void *, cl_int *)                                \
    X(cl_mem, clCreateBufferWithProperties, cl_context, const cl_flags *, cl_flags, size_t, void *,          \
      cl_int *)                                                                                              \
    X(cl_mem, clCreateSubBuffer, cl_mem, cl_flags, cl_uint, const cl_buffer_region *, cl_int *)              \
    X(cl_mem, clCreateImage, cl_context, cl_flags, const void *, const cl_image_desc *, void *, cl_int *)    \
    X(cl_mem, clCreateImageWithProperties, cl_context, const cl_flags *, cl_flags, const void *,             \
      const cl_image_desc *, void *, cl_int *)                                                               \
    X(cl_mem, clCreateImage2D, cl_context, cl_flags, const void *, size_t, size_t, size_t, void *, cl_int *) \
    X(cl_mem, clCreateImage3D, cl_context, cl_flags, const void *, size_t, size_t, size_t, size_t, size_t,   \
      void *, cl_int *)                                                                                      \
    X(cl_mem, clCreatePipe, cl_context, cl_flags, cl_uint, cl_uint, const intptr_t *, cl_int *)              \
    X(cl_mem, clCreateFromGLBuffer, cl_context, cl_flags, cl_uint, cl_int *)                                 \
    X(cl_mem, clCreateFromGLRenderbuffer, cl_context, cl_flags, cl_uint, cl_int *)                           \
    X(cl_mem, clCreateFromGLTexture, cl_context, cl_flags, cl_uint, cl_int, cl_uint, cl_int *)               \
    X(cl_mem, clCreateFromGLTexture2D, cl_context, cl_flags, cl_uint, cl_int, cl_uint, cl_int *)             \
    X(cl_mem, clCreateFromGLTexture3D, cl_context, cl_flags, cl_uint, cl_int, cl_uint, cl_int *)             \
    X(void *, clGetExtensionFunctionAddress, const char *)                                                   \
    X(void *, clGetExtensionFunctionAddressForPlatform, cl_platform, const char *)                           \
    X(cl_int, clRetainMemObject, cl_mem)                                                                     \
    X(cl_int, clReleaseMemObject, cl_mem)                                                                    \
    X(cl_int, clGetMemObjectInfo, cl_mem, cl_uint, ANSWER)                                                   \
    X(cl_int, clGetImageInfo, cl_mem, cl_uint, ANSWER)                                                       \
    X(void *, clSVMAlloc, cl_context, cl_flags, size_t, cl_uint)                                             \
    X(void, clSVMFree, cl_context, void *)                                                                   \
    X(cl_int, clEnqueueSVMFree, cl_queue, cl_uint, void **, SVMFreeCallback, void *, EVENTS)                 \
    X(cl_kernel, clCreateKernel, cl_program, const char *, cl_int *)                                         \
    X(cl_int, clCreateKernelsInProgram, cl_program, cl_uint, cl_kernel *, cl_uint *)                         \
    X(cl_kernel, clCloneKernel, cl_kernel, cl_int *)                                                         \
    X(cl_int, clRetainKernel, cl_kernel)                                                                     \
    X(cl_int, clReleaseKernel, cl_kernel)                                                                    \
    X(cl_int, clSetKernelArg, cl_kernel, cl_uint, size_t, const void *)                                      \
    X(cl_int, clSetKernelArgSVMPointer, cl_kernel, cl_uint, const void *)                                    \
    X(cl_int, clEnqueueNDRangeKernel, cl_queue, cl_kernel, cl_uint, Sizes, Sizes, Sizes, EVENTS)             \
    X(cl_int, clEnqueueTask, cl_queue, cl_kernel, EVENTS)                                                    \
    X(cl_int, clEnqueueNativeKernel, cl_queue, void (*)(void *), void *, size_t, cl_uint, const cl_mem *,    \
      const void **, EVENTS)                                                                                 \
    X(cl_int, clEnqueueReadBuffer, cl_queue, cl_mem, cl_bool, size_t, size_t, void *, EVENTS)                \
    X(cl_int, clEnqueueWriteBuffer, cl_queue, cl_mem, cl_bool, size_t, size_t, const void *, EVENTS)         \
    X(cl_int, clEnqueueCopyBuffer, cl_queue, cl_mem, cl_mem, size_t, size_t, size_t, EVENTS)                 \
    X(cl_int, clEnqueueFillBuffer, cl_queue, cl_mem, const void *, size_t, size_t, size_t, EVENTS)           \
    X(cl_int, clEnqueueReadBufferRect, cl_queue, cl_mem, cl_bool, Sizes, Sizes, Sizes, size_t, size_t,       \
      size_t, size_t, void *, EVENTS)                                                                        \
    X(cl_int, clEnqueueWriteBufferRect, cl_queue, cl_mem, cl_bool, Sizes, Sizes, Sizes, size_t, size_t,      \
      size_t, size_t, const void *, EVENTS)                                                                  \
    X(cl_int, clEnqueueCopyBufferRect, cl_queue, cl_mem, cl_mem, Sizes, Sizes, Sizes, size_t, size_t,        \
      size_t, size_t, EVENTS)                                                                                \
    X(cl_int, clEnqueueCopyBufferToImage, cl_queue, cl_mem, cl_mem, size_t, Sizes, Sizes, EVENTS)            \
    X(cl_int, clEnqueueCopyImageToBuffer, cl_queue, cl_mem, cl_mem, Sizes, Sizes, size_t, EVENTS)            \
    X(cl_int, clEnqueueReadImage, cl_queue, cl_mem, cl_bool, Sizes, Sizes, size_t, size_t, void *, EVENTS)   \
    X(cl_int, clEnqueueWriteImage, cl_queue, cl_mem, cl_bool, Sizes, Sizes, size_t, size_t, const void *,    \
      EVENTS)                                                                                                \
    X(cl_int, clEnqueueCopyImage, cl_queue, cl_mem, cl_mem, Sizes, Sizes, Sizes, EVENTS)                     \
    X(cl_int, clEnqueueFillImage, cl_queue, cl_mem, const void *, Sizes, Sizes, EVENTS)                      \
    X(void *, clEnqueueMapBuffer, cl_queue, cl_mem, cl_bool, cl_flags, size_t, size_t, EVENTS, cl_int *)     \
    X(void *, clEnqueueMapImage, cl_queue, cl_mem, cl_bool, cl_flags, Sizes, Sizes, size_t *, size_t *,      \
      EVENTS, cl_int *)                                                                                      \
    X(cl_int, clEnqueueUnmapMemObject, cl_queue, cl_mem, void *, EVENTS)                                     \
    X(cl_int, clEnqueueMigrateMemObjects, cl_queue, cl_uint, const cl_mem *, cl_flags, EVENTS)

// The functions that the hooks only call. OpenCL 1.2 has them all.
#define HELPER_FUNCTIONS(X)                                                               \
    X(cl_int, clGetPlatformIDs, cl_uint, cl_platform *, cl_uint *)                        \
    X(cl_int, clGetPlatformInfo, cl_platform, cl_uint, ANSWER)                            \
    X(cl_int, clGetDeviceIDs, cl_platform, cl_flags, cl_uint, cl_device *, cl_uint *)     \
    X(cl_int, clGetDeviceInfo, cl_device, cl_uint, ANSWER)                                \
    X(cl_int, clGetContextInfo, cl_context, cl_uint, ANSWER)                              \
    X(cl_int, clGetCommandQueueInfo, cl_queue, cl_uint, ANSWER)                           \
    X(cl_int, clGetKernelInfo, cl_kernel, cl_uint, ANSWER)                                \
    X(cl_int, clGetKernelArgInfo, cl_kernel, cl_uint, cl_uint, ANSWER)                    \
    X(cl_int, clGetEventInfo, cl_event, cl_uint, ANSWER)                                  \
    X(cl_int, clSetMemObjectDestructorCallback, cl_mem, void (*)(cl_mem, void *), void *) \
    X(cl_int, clEnqueueMarkerWithWaitList, cl_queue, EVENTS)                              \
    X(cl_int, clFlush, cl_queue)

// The real functions behind a library's calls. Each wheel brings its own copy of the OpenCL loader, so they
// differ from one library to the next.
struct Api {
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__) = nullptr;
    HOOKED_FUNCTIONS(MEMBER)
    HELPER_FUNCTIONS(MEMBER)
#undef MEMBER
    // PyOpenCL creates and releases objects with the GIL held, at points where Python code may run. That is
    // not known of any other library.
    bool is_pyopencl = false;
    std::string library;  // The file of the C library that calls through these. Empty if that is not known.
};

// The answer to a query of a fixed size, or zero if the driver gives none.
template <class T, class Query, class Object>
T ask(Query query, Object object, cl_uint name) {
    T value{};
    return query(object, name, sizeof value, &value, nullptr) == CL_SUCCESS ? value : T{};
}

template <class T, class Query, class Object>
std::vector<T> ask_list(Query query, Object object, cl_uint name) {
    size_t nbytes = 0;
    if (query(object, name, 0, nullptr, &nbytes) != CL_SUCCESS) return {};
    std::vector<T> values(nbytes / sizeof(T));
    if (query(object, name, nbytes, values.data(), nullptr) != CL_SUCCESS) return {};
    return values;
}

inline std::vector<char> device_info(const Api &api, cl_device device, cl_uint name) {
    return ask_list<char>(api.clGetDeviceInfo, device, name);
}

inline std::string platform_name(const Api &api, cl_device device) {
    auto platform = ask<cl_platform>(api.clGetDeviceInfo, device, CL_DEVICE_PLATFORM);
    auto name = ask_list<char>(api.clGetPlatformInfo, platform, CL_PLATFORM_NAME);
    return name.empty() ? "" : name.data();
}

inline std::vector<cl_device> all_devices(const Api &api) {
    cl_uint count = 0;
    api.clGetPlatformIDs(0, nullptr, &count);
    std::vector<cl_platform> platforms(count);
    api.clGetPlatformIDs(count, platforms.data(), nullptr);
    std::vector<cl_device> devices;
    for (cl_platform each : platforms) {
        if (api.clGetDeviceIDs(each, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS) continue;
        devices.resize(devices.size() + count);
        api.clGetDeviceIDs(each, CL_DEVICE_TYPE_ALL, count, &devices[devices.size() - count], nullptr);
    }
    return devices;
}

// Fails a call that gives its status through a pointer.
inline std::nullptr_t fail(cl_int *status, cl_int code) {
    if (status) *status = code;
    return nullptr;
}

}  // namespace observer

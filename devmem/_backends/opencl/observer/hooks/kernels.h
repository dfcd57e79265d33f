// The hooks for kernels: which buffers each has as arguments, and its launches.
#pragma once

#include <cstring>

#include "../ordering.h"

namespace observer {

inline void note_new_kernel(cl_kernel kernel, cl_kernel cloned = nullptr) {
    if (!kernel) return;
    Locked locked;
    Kernel *source = find(records.kernels, cloned);
    records.kernels[kernel] = Kernel{1, source ? source->arguments : std::vector<Argument>()};
}

inline cl_kernel on_clCreateKernel(const Api &api, cl_program program, const char *name, cl_int *status) {
    cl_kernel kernel = api.clCreateKernel(program, name, status);
    return note_new_kernel(kernel), kernel;
}

inline cl_kernel on_clCloneKernel(const Api &api, cl_kernel source, cl_int *status) {
    cl_kernel kernel = api.clCloneKernel(source, status);
    return note_new_kernel(kernel, source), kernel;
}

inline cl_int on_clCreateKernelsInProgram(
    const Api &api, cl_program program, cl_uint room, cl_kernel *kernels, cl_uint *count) {
    cl_uint made = 0;
    cl_int status = api.clCreateKernelsInProgram(program, room, kernels, &made);
    if (status != CL_SUCCESS) return status;
    if (count) *count = made;
    for (cl_uint index = 0; kernels && index < made; index++) note_new_kernel(kernels[index]);
    return status;
}

inline cl_int on_clRetainKernel(const Api &api, cl_kernel handle) {
    cl_int status = api.clRetainKernel(handle);
    Locked locked;
    Kernel *kernel = status == CL_SUCCESS ? find(records.kernels, handle) : nullptr;
    if (kernel && kernel->holders != UNCOUNTED) kernel->holders++;
    return status;
}

inline cl_int on_clReleaseKernel(const Api &api, cl_kernel handle) {
    // The driver's count includes launches that are still running, so it serves only where ours is missing.
    bool is_last = ask<cl_uint>(api.clGetKernelInfo, handle, CL_KERNEL_REFERENCE_COUNT) == 1;
    {
        Locked locked;
        Kernel *kernel = find(records.kernels, handle);
        if (kernel && (kernel->holders == UNCOUNTED ? is_last : !--kernel->holders))
            records.kernels.erase(handle);
    }
    return api.clReleaseKernel(handle);
}

inline void note_argument(cl_kernel handle, cl_uint index, cl_mem value) {
    Locked locked;
    auto *memory = find(records.memory, value);
    if (memory && (*memory)->lease && (!(*memory)->is_freed || find_freed(value))) {
        auto &arguments = records.kernels[handle].arguments;
        if (index >= arguments.size()) arguments.resize(index + 1);
        arguments[index] = {*memory, (*memory)->lease};
    } else if (Kernel *kernel = find(records.kernels, handle); kernel && index < kernel->arguments.size()) {
        kernel->arguments[index] = {};
    }
}

// Whether an argument that cannot be used as a buffer is a plain number.
inline bool is_number(const Api &api, cl_kernel kernel, cl_uint index) {
    cl_uint space = 0;
    if (!api.clGetKernelArgInfo(
            kernel, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER, sizeof space, &space, nullptr)) {
        return space == CL_KERNEL_ARG_ADDRESS_PRIVATE;
    }
    // Most drivers answer that only for a program that was built to. But only a buffer may be set to null.
    return api.clSetKernelArg(kernel, index, sizeof(cl_mem), nullptr) != CL_SUCCESS;
}

// Some drivers refuse an argument of another context themselves, but do not say that this is the reason.
inline cl_int explain_refused_argument(const Api &api, cl_kernel kernel, cl_mem handle) {
    auto context = ask<cl_context>(api.clGetKernelInfo, kernel, CL_KERNEL_CONTEXT);
    std::shared_ptr<Lease> lease;
    {
        Locked locked;
        if (Memory *memory = find_memory(handle)) lease = memory->lease;
    }
    bool is_foreign = lease && context && lease->context != context;
    return is_foreign ? refuse(api, lease, Misuse::OTHER_CONTEXT) : CL_INVALID_MEM_OBJECT;
}

inline cl_int on_clSetKernelArg(
    const Api &api, cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    if (size != sizeof(cl_mem)) return api.clSetKernelArg(kernel, index, size, value);
    cl_mem handle = nullptr;
    if (value) std::memcpy(&handle, value, size);
    bool is_freed = false;
    if (records.is_tracking) {
        Locked locked;
        is_freed = bool(find_freed(handle));
    }
    // The driver must not see a freed object. The launch is what gets refused.
    bool is_withheld = is_freed && !is_number(api, kernel, index);
    cl_int status = is_withheld ? CL_SUCCESS : api.clSetKernelArg(kernel, index, size, value);
    if (status == CL_SUCCESS) note_argument(kernel, index, is_freed && !is_withheld ? nullptr : handle);
    return status == CL_INVALID_MEM_OBJECT ? explain_refused_argument(api, kernel, handle) : status;
}

inline cl_int on_clSetKernelArgSVMPointer(
    const Api &api, cl_kernel kernel, cl_uint index, const void *address) {
    cl_int status = api.clSetKernelArgSVMPointer(kernel, index, address);
    if (status == CL_SUCCESS) note_argument(kernel, index, nullptr);
    return status;
}

inline bool is_gone(const Argument &argument) {
    auto &[memory, lease] = argument;
    return lease->is_pooled ? lease->has_ended || memory->is_released_child() : memory->is_freed;
}

// `context` is the queue's. It is null while tracking is off, when only devmem's own memory is checked.
inline bool is_foreign(const Argument &argument, cl_context context) {
    return context && argument.lease->context != context;
}

inline void touch_arguments(Call &call, cl_kernel handle, cl_context context) {
    Locked locked;
    Kernel *kernel = find(records.kernels, handle);
    if (!kernel) return;
    for (const Argument &each : kernel->arguments) {
        if (!each.lease) continue;
        call.touch(each.lease, WRITES);  // What a kernel does with an argument is not known.
        if (is_gone(each)) call.freed = each.lease;
        if (is_foreign(each, context)) call.foreign = each.lease;
    }
}

// A number of eight bytes can equal a handle, and must not get a launch refused. Says whether it found one.
inline bool forget_numbers(const Api &api, cl_kernel handle, cl_context context) {
    std::vector<cl_uint> unusable;
    {
        Locked locked;
        Kernel *kernel = find(records.kernels, handle);
        for (cl_uint index = 0; kernel && index < kernel->arguments.size(); index++) {
            const Argument &each = kernel->arguments[index];
            if (!each.lease || each.memory->is_image) continue;
            if (is_gone(each) || is_foreign(each, context)) unusable.push_back(index);
        }
    }
    bool found = false;
    for (cl_uint index : unusable) {
        if (is_number(api, handle, index)) note_argument(handle, index, nullptr), found = true;
    }
    return found;
}

template <class Enqueue>
cl_int launch(const Api &api, cl_queue queue, cl_kernel kernel, EVENTS, Enqueue enqueue) {
    cl_context context = nullptr;
    if (records.is_tracking) {
        records.launch_count->fetch_add(1, std::memory_order_relaxed);
        context = ask<cl_context>(api.clGetCommandQueueInfo, queue, CL_QUEUE_CONTEXT);
    }
    while (true) {
        Call call(api, queue, WAITS);
        touch_arguments(call, kernel, context);
        if (call.prepare()) return call.enqueue(false, enqueue);
        if ((call.freed || call.foreign) && forget_numbers(api, kernel, context)) continue;
        if (call.freed) return refuse(api, call.freed, Misuse::USE_AFTER_FREE);
        // Drivers check the context of a copy, but some run a kernel on memory of another context.
        if (call.foreign) return refuse(api, call.foreign, Misuse::OTHER_CONTEXT);
        return enqueue(WAITS);
    }
}

inline cl_int on_clEnqueueNDRangeKernel(
    const Api &api, cl_queue queue, cl_kernel kernel, cl_uint axes, Sizes offset, Sizes global, Sizes local,
    EVENTS) {
    return launch(api, queue, kernel, WAITS, [&](EVENTS) {
        return api.clEnqueueNDRangeKernel(queue, kernel, axes, offset, global, local, WAITS);
    });
}

inline cl_int on_clEnqueueTask(const Api &api, cl_queue queue, cl_kernel kernel, EVENTS) {
    return launch(api, queue, kernel, WAITS, [&](EVENTS) { return api.clEnqueueTask(queue, kernel, WAITS); });
}

}  // namespace observer

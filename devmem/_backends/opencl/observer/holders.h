// Counts who holds each memory object, and notices the plain ones that are made while tracking is on.
#pragma once

#include "notices.h"

namespace observer {

// These two are called under the lock. `remove_holder` gives the lease if that was the last of its holders.

inline void add_holder(Memory &memory) {
    if (!memory.holders++ && memory.lease) memory.lease->holders++;
}

inline std::shared_ptr<Lease> remove_holder(cl_mem handle, Memory &memory) {
    if (--memory.holders) return nullptr;
    std::shared_ptr<Lease> lease = memory.lease;
    if (memory.is_child) records.memory.erase(handle);
    return lease && !--lease->holders ? lease : nullptr;
}

// The driver has really freed it. If it still has holders, code that the observer cannot see has released it.
// This may run on a driver's thread, at any time.
inline void on_destroyed(cl_mem handle, void *) {
    if (records.is_passive) return;
    std::shared_ptr<Lease> unheld;
    {
        Locked locked;
        Memory *memory = find_memory(handle);
        if (memory && memory->holders) memory->holders = 1, unheld = remove_holder(handle, *memory);
        records.memory.erase(handle);
    }
    if (unheld) tell_unheld(nullptr, unheld);
}

// Records a memory object that the program has just made, and so holds.
inline void add_memory(const Api &api, cl_mem handle, Memory memory) {
    // PoCL 7 frees an object that has a callback on another thread. For a sub-buffer, that races with the
    // next use of its parent, and the driver aborts.
    if (!memory.is_sub_buffer()) api.clSetMemObjectDestructorCallback(handle, on_destroyed, nullptr);
    memory.holders = memory.mappings = 0;
    auto record = std::make_shared<Memory>(std::move(memory));
    Locked locked;
    add_holder(*record);
    records.memory[handle] = record;
}

inline cl_int on_clRetainMemObject(const Api &api, cl_mem handle) {
    cl_int status = api.clRetainMemObject(handle);
    Locked locked;
    if (Memory *memory = status == CL_SUCCESS ? find_memory(handle) : nullptr) add_holder(*memory);
    return status;
}

inline cl_int release_child(const Api &api, cl_mem handle, Lease &lease) {
    auto child = share(new BusyChild(api, handle));
    if (!child->is_idle()) {
        Locked locked;
        lease.busy_children.push_back(child);
    }
    return CL_SUCCESS;
}

inline cl_int on_clReleaseMemObject(const Api &api, cl_mem handle) {
    std::shared_ptr<Lease> unheld, parents;
    {
        Locked locked;
        Memory *memory = find_memory(handle);
        if (memory && memory->holders > memory->mappings) {
            if (memory->is_sub_buffer() && memory->is_pooled() && memory->holders == 1)
                parents = memory->lease;
            unheld = remove_holder(handle, *memory);
        } else if (memory && memory->base && !memory->is_child) {
            return CL_SUCCESS;  // One release too many. It would take away the pool's own reference.
        }
    }
    cl_int status = parents ? release_child(api, handle, *parents) : api.clReleaseMemObject(handle);
    if (unheld) tell_unheld(&api, unheld);
    return status;
}

// A mapping holds the memory as a reference does.

inline void note_mapping(cl_mem handle) {
    Locked locked;
    if (Memory *memory = find_memory(handle)) memory->mappings++, add_holder(*memory);
}

inline void note_unmapping(const Api &api, cl_mem handle) {
    std::shared_ptr<Lease> unheld;
    {
        Locked locked;
        Memory *memory = find_memory(handle);
        if (memory && memory->mappings) memory->mappings--, unheld = remove_holder(handle, *memory);
    }
    if (unheld) tell_unheld(&api, unheld);
}

// Tracking.

inline bool is_tracked() { return records.is_tracking && !this_thread.devmem_calls; }

// A notice of something new in a context. It counts on the context's first device until another uses it.
inline Notice made_in(const Api &api, cl_context context, Notice::Kind kind, size_t nbytes) {
    auto devices = ask_list<cl_device>(api.clGetContextInfo, context, CL_CONTEXT_DEVICES);
    Notice notice{kind,  std::make_shared<Lease>(), &api, context, devices.empty() ? nullptr : devices[0],
                  nbytes};
    notice.lease->context = context;
    if (devices.size() > 1) notice.lease->device = devices[0];
    return notice;
}

inline void note_failure(const Api &api, cl_context context, size_t nbytes, cl_int code) {
    bool is_full = code <= CL_MEM_OBJECT_ALLOCATION_FAILURE && code >= CL_OUT_OF_HOST_MEMORY;
    if (!nbytes || !(is_full || code == CL_INVALID_BUFFER_SIZE)) return;
    Notice notice = made_in(api, context, Notice::FAILED, nbytes);
    notice.code = code;
    tell(api, std::move(notice));
}

// A plain memory object or SVM allocation that the driver has just made.
struct Newcomer {
    cl_context context;
    size_t nbytes;
    cl_flags flags = 0;
    bool is_replaceable = false;  // Whether it is a buffer that a guarded one could stand for.
    void *content = nullptr;
};

// Tells Python of it. `record(lease)` is called if it stays as it is. Otherwise the caller must free it, and
// use `*replacement` or fail with the returned status.
template <class Record>
cl_int announce(const Api &api, const Newcomer &made, cl_mem *replacement, Record record) {
    Notice notice = made_in(api, made.context, Notice::MEMORY_MADE, made.nbytes);
    if (!may_call_python(api)) {
        record(notice.lease);
        tell(api, std::move(notice));
        return CL_SUCCESS;
    }
    cl_int status = CL_SUCCESS;
    *replacement = listener.admit(notice, made.flags, made.is_replaceable, made.content, &status);
    if (status == CL_SUCCESS && !*replacement) record(notice.lease);
    return status;
}

// `create(&code)` makes a memory object that has memory of its own. `made.nbytes` is 0 if only the driver
// knows it.
template <class Create>
cl_mem create_plain(const Api &api, Newcomer made, cl_int *status, Create create) {
    if (!is_tracked()) return create(status);
    cl_int code = CL_SUCCESS;
    cl_mem handle = create(&code), replacement = nullptr;
    if (!handle) return note_failure(api, made.context, made.nbytes, code), fail(status, code);
    if (!made.nbytes) made.nbytes = ask<size_t>(api.clGetMemObjectInfo, handle, CL_MEM_SIZE);
    code = announce(api, made, &replacement, [&](auto &lease) { add_memory(api, handle, Memory{lease}); });
    if (status) *status = code;
    if (code == CL_SUCCESS && !replacement) return handle;
    api.clReleaseMemObject(handle);
    return replacement;
}

inline cl_mem on_clCreateBuffer(
    const Api &api, cl_context context, cl_flags flags, size_t size, void *host, cl_int *status) {
    return create_plain(api, {context, size, flags, true, host}, status, [&](cl_int *code) {
        return api.clCreateBuffer(context, flags, size, host, code);
    });
}

inline cl_mem on_clCreateBufferWithProperties(
    const Api &api, cl_context context, const cl_flags *properties, cl_flags flags, size_t size, void *host,
    cl_int *status) {
    bool has_properties = properties && *properties;
    return create_plain(api, {context, size, flags, !has_properties, host}, status, [&](cl_int *code) {
        return api.clCreateBufferWithProperties(context, properties, flags, size, host, code);
    });
}

inline cl_mem on_clCreateImage2D(
    const Api &api, cl_context context, cl_flags flags, const void *format, size_t width, size_t height,
    size_t pitch, void *host, cl_int *status) {
    return create_plain(api, {context}, status, [&](cl_int *code) {
        return api.clCreateImage2D(context, flags, format, width, height, pitch, host, code);
    });
}

inline cl_mem on_clCreateImage3D(
    const Api &api, cl_context context, cl_flags flags, const void *format, size_t width, size_t height,
    size_t depth, size_t row_pitch, size_t slice_pitch, void *host, cl_int *status) {
    return create_plain(api, {context}, status, [&](cl_int *code) {
        return api.clCreateImage3D(
            context, flags, format, width, height, depth, row_pitch, slice_pitch, host, code);
    });
}

inline void *on_clSVMAlloc(
    const Api &api, cl_context context, cl_flags flags, size_t size, cl_uint alignment) {
    void *address = api.clSVMAlloc(context, flags, size, alignment);
    if (!is_tracked()) return address;
    if (!address) return note_failure(api, context, size, CL_OUT_OF_RESOURCES), nullptr;
    cl_mem no_replacement = nullptr;
    cl_int status = announce(api, {context, size}, &no_replacement, [&](auto &lease) {
        Locked locked;
        lease->holders = 1, records.svm[address] = lease;
    });
    if (status == CL_SUCCESS) return address;
    api.clSVMFree(context, address);
    return nullptr;
}

inline void forget_svm(const Api &api, void *address) {
    std::shared_ptr<Lease> lease;
    {
        Locked locked;
        auto found = records.svm.extract(address);
        if (!found) return;
        lease = found.mapped(), lease->holders = 0;
    }
    tell_unheld(&api, lease);
}

inline void on_clSVMFree(const Api &api, cl_context context, void *address) {
    forget_svm(api, address);
    api.clSVMFree(context, address);
}

inline cl_int on_clEnqueueSVMFree(
    const Api &api, cl_queue queue, cl_uint count, void **addresses, SVMFreeCallback callback, void *data,
    EVENTS) {
    // Forget the addresses before the driver's call, as it may give them to another thread at once. If there
    // is a callback, the driver leaves the freeing to that.
    for (cl_uint index = 0; addresses && !callback && index < count; index++)
        forget_svm(api, addresses[index]);
    return api.clEnqueueSVMFree(queue, count, addresses, callback, data, wait_count, wait_list, event);
}

}  // namespace observer

// Notices the plain memory that libraries make while tracking is on, and keeps it under a limit.
#pragma once

#include <string_view>

#include "holders.h"

namespace observer {

inline bool is_tracked() { return records.is_tracking && !this_thread.devmem_calls; }

// A notice of something new in a context. It counts on the context's first device until another uses it.
inline Notice made_in(const Api &api, cl_context context, Notice::Kind kind, size_t nbytes) {
    auto devices = ask_list<cl_device>(api.clGetContextInfo, context, CL_CONTEXT_DEVICES);
    Notice notice{kind,  std::make_shared<Lease>(), &api, context, devices.empty() ? nullptr : devices[0],
                  nbytes};
    notice.lease->context = context, notice.lease->nbytes = nbytes;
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

// For a C library's request, about which Python cannot be asked.
inline bool is_over_limit(const Notice &notice) {
    Locked locked;
    Limit *limit = find(records.limits, notice.device);
    if (!limit) return false;
    return *limit->in_use + *limit->external + records.unread_bytes + int64_t(notice.nbytes) > limit->nbytes;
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
        if (is_over_limit(notice)) {
            notice.kind = Notice::FAILED, notice.code = OVER_LIMIT;
            return tell(api, std::move(notice)), CL_MEM_OBJECT_ALLOCATION_FAILURE;
        }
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
    bool is_image = !made.nbytes;
    if (!made.nbytes) made.nbytes = ask<size_t>(api.clGetMemObjectInfo, handle, CL_MEM_SIZE);
    code = announce(api, made, &replacement, [&](auto &lease) {
        Memory memory{lease};
        memory.is_image = is_image;
        add_memory(api, handle, memory);
    });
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

// These objects' memory is not OpenCL's, or has no size. They get a hook only for `forget_freed`.
template <auto real>
struct PassedOn;

template <class... Arguments, cl_mem (*Api::*real)(Arguments...)>
struct PassedOn<real> {
    static cl_mem call(const Api &api, Arguments... arguments) { return (api.*real)(arguments...); }
};

constexpr auto on_clCreatePipe = PassedOn<&Api::clCreatePipe>::call;
constexpr auto on_clCreateFromGLBuffer = PassedOn<&Api::clCreateFromGLBuffer>::call;
constexpr auto on_clCreateFromGLRenderbuffer = PassedOn<&Api::clCreateFromGLRenderbuffer>::call;
constexpr auto on_clCreateFromGLTexture = PassedOn<&Api::clCreateFromGLTexture>::call;
constexpr auto on_clCreateFromGLTexture2D = PassedOn<&Api::clCreateFromGLTexture2D>::call;
constexpr auto on_clCreateFromGLTexture3D = PassedOn<&Api::clCreateFromGLTexture3D>::call;

// An extension's function has no hook. If it makes objects, an old address no longer shows a freed one.
inline void note_extension(const char *name) {
    std::string_view text = name ? name : "";
    for (const char *word : {"Buffer", "Image", "Surface", "Texture", "Import"}) {
        if (text.find(word) != text.npos) records.has_unseen_makers = true;
    }
}

inline void *on_clGetExtensionFunctionAddress(const Api &api, const char *name) {
    return note_extension(name), api.clGetExtensionFunctionAddress(name);
}

inline void *on_clGetExtensionFunctionAddressForPlatform(
    const Api &api, cl_platform platform, const char *name) {
    return note_extension(name), api.clGetExtensionFunctionAddressForPlatform(platform, name);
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

// Memory from before tracking began.

inline cl_mem parent_of(const Api &api, cl_mem handle) {
    return ask<cl_mem>(api.clGetMemObjectInfo, handle, CL_MEM_ASSOCIATED_MEMOBJECT);
}

// `holders` is how many of PyOpenCL's objects stand for it. Gives its lease, which is the parent's for a
// sub-buffer or an image over a buffer.
inline std::shared_ptr<Lease> adopt_memory(const Api &api, cl_mem handle, int holders) {
    forget_freed(handle);
    {
        Locked locked;
        if (Memory *known = find_memory(handle)) return known->lease;
    }
    Memory memory;
    cl_mem parent = parent_of(api, handle);
    memory.is_child = parent;
    // Intel's runtime tells nothing of a parent that was released. Then the child's own bytes count.
    if (parent && ask<size_t>(api.clGetMemObjectInfo, parent, CL_MEM_SIZE)) {
        memory.lease = adopt_memory(api, parent, 0);
    } else {
        auto context = ask<cl_context>(api.clGetMemObjectInfo, handle, CL_MEM_CONTEXT);
        auto nbytes = ask<size_t>(api.clGetMemObjectInfo, handle, CL_MEM_SIZE);
        memory.lease = made_in(api, context, Notice::MEMORY_MADE, nbytes).lease;
    }
    add_memory(api, handle, memory);
    Locked locked;
    Memory *record = find_memory(handle);
    if (record && holders) record->holders = holders;
    if (record && !holders) remove_holder(handle, *record);
    return memory.lease;
}

inline std::shared_ptr<Lease> adopt_svm(void *address) {
    Locked locked;
    std::shared_ptr<Lease> &lease = records.svm[address];
    if (!lease) lease = std::make_shared<Lease>(), lease->holders = 1;
    return lease;
}

// Notes the line that made a plain lease. Python may hear of a C library's only after its release.
inline void set_line(Lease &lease, int made_at) {
    Locked locked;
    bool is_backlogged = lease.is_backlogged;
    set_backlogged(lease, false);
    lease.made_at = made_at;
    set_backlogged(lease, is_backlogged);
}

inline void set_limit(cl_device device, Limit limit) {
    Locked locked;
    records.limits[device] = limit;
}

// That of all lines together comes first, as line -1.
inline std::vector<std::pair<int, Backlog>> read_backlog() {
    Locked locked;
    std::vector<std::pair<int, Backlog>> found{{-1, records.backlog}};
    found.insert(found.end(), records.backlog_by_line.begin(), records.backlog_by_line.end());
    return found;
}

inline void restart_backlog() {
    Locked locked;
    records.backlog.most = records.backlog.nbytes;
    for (auto &[line, each] : records.backlog_by_line) each.most = each.nbytes;
}

}  // namespace observer

// Makes devmem's memory look like a plain buffer of the size that was asked for.
//
// A cached buffer may be larger than its owner's request. Under the sanitizer the program's handle is even a
// sub-buffer, between guard bytes. The hooks here hide both from queries, sub-buffers and images.
#pragma once

#include <cstring>
#include <optional>

#include "tracking.h"

namespace observer {

inline std::optional<Memory> copy_of_record(cl_mem handle) {
    Locked locked;
    Memory *memory = find_memory(handle);
    return memory && memory->lease ? std::optional<Memory>(*memory) : std::nullopt;
}

template <class T>
void overwrite(void *value, T with) {
    std::memcpy(value, &with, sizeof with);
}

// Gives the status that refuses a call on a freed object, or else success.
inline cl_int refuse_if_freed(const Api &api, cl_mem handle) {
    std::shared_ptr<Memory> freed;
    {
        Locked locked;
        freed = find_freed(handle);
    }
    return freed ? refuse(api, freed->lease, Misuse::USE_AFTER_FREE) : CL_SUCCESS;
}

inline cl_int on_clGetMemObjectInfo(const Api &api, cl_mem handle, cl_uint name, ANSWER) {
    if (cl_int refusal = refuse_if_freed(api, handle)) return refusal;  // PyOpenCL asks before each copy.
    cl_int status = api.clGetMemObjectInfo(handle, name, room, value, needed);
    if (status != CL_SUCCESS || !value || name < CL_MEM_FLAGS || name > CL_MEM_OFFSET) return status;
    Locked locked;
    Memory *memory = find_memory(handle);
    if (!memory || !memory->is_pooled()) return status;
    if (name == CL_MEM_SIZE && !memory->is_image) overwrite(value, memory->size);
    if (name == CL_MEM_FLAGS && memory->flags) overwrite(value, memory->flags);
    if (name == CL_MEM_ASSOCIATED_MEMOBJECT) overwrite(value, memory->parent);
    if (name == CL_MEM_OFFSET) overwrite(value, memory->origin);
    if (name == CL_MEM_REFERENCE_COUNT && !memory->is_child) --*(cl_uint *)value;  // The pool's.
    return status;
}

inline cl_int on_clGetImageInfo(const Api &api, cl_mem handle, cl_uint name, ANSWER) {
    cl_int status = api.clGetImageInfo(handle, name, room, value, needed);
    if (status != CL_SUCCESS || !value || name != CL_IMAGE_BUFFER) return status;
    Locked locked;
    Memory *memory = find_memory(handle);
    if (memory && memory->is_pooled() && *(cl_mem *)value) overwrite(value, memory->parent);
    return status;
}

// Drivers differ in what they refuse, and in the error that they give. So to learn what a plain buffer would
// do, this makes one and tries. `create(parent, &code)` makes a child of it.
template <class Create>
cl_int try_on_plain_buffer(const Api &api, const Memory &memory, cl_flags *child_flags, Create create) {
    cl_int code = CL_SUCCESS;
    cl_flags flags = memory.flags & ~CL_MEM_COPY_HOST_PTR;
    cl_mem plain = api.clCreateBuffer(memory.lease->context, flags, memory.size, nullptr, &code);
    if (!plain) return CL_SUCCESS;  // The device is full, which the real call need not mind.
    if (cl_mem child = create(plain, &code)) {
        *child_flags = ask<cl_flags>(api.clGetMemObjectInfo, child, CL_MEM_FLAGS);
        api.clReleaseMemObject(child);
    }
    api.clReleaseMemObject(plain);
    return code;
}

inline Memory child_of(const Memory &parent) {
    Memory child{parent.lease};
    child.is_child = true, child.base = parent.base;
    return child;
}

inline cl_mem on_clCreateSubBuffer(
    const Api &api, cl_mem handle, cl_flags flags, cl_uint kind, const cl_buffer_region *region,
    cl_int *status) {
    auto create = [&](cl_mem of, cl_int *code) {
        return api.clCreateSubBuffer(of, flags, kind, region, code);
    };
    if (cl_int refusal = refuse_if_freed(api, handle)) return fail(status, refusal);
    auto parent = this_thread.devmem_calls ? std::nullopt : copy_of_record(handle);
    if (!parent) return create(handle, status);
    Memory child = child_of(*parent);
    bool is_valid = region && kind == CL_BUFFER_CREATE_TYPE_REGION && (!parent->is_child || parent->may_nest);
    if (!parent->is_pooled() || !is_valid) {
        cl_mem made = create(handle, status);
        if (made && !parent->is_pooled()) add_memory(api, made, child);
        return made;
    }
    bool fits = region->origin <= parent->size && region->size <= parent->size - region->origin;
    if (!fits || parent->is_guarded) {
        cl_int code = try_on_plain_buffer(api, *parent, &child.flags, create);
        if (code != CL_SUCCESS || !fits) return fail(status, code != CL_SUCCESS ? code : CL_INVALID_VALUE);
        if (child.flags) {
            flags = child.flags & (CL_MEM_DEVICE_ACCESS | CL_MEM_HOST_ACCESS);
            child.flags |= parent->flags & CL_MEM_COPY_HOST_PTR;
        }
    }
    child.size = region->size, child.offset = parent->offset + region->origin;
    child.parent = parent->is_child ? parent->parent : handle, child.origin = parent->origin + region->origin;
    cl_buffer_region real{child.offset, child.size};
    cl_mem made = api.clCreateSubBuffer(child.base, flags, kind, &real, status);
    if (made) add_memory(api, made, child);
    return made;
}

inline bool is_pocl_on_the_cpu(const Api &api, cl_device device) {
    bool is_cpu = ask<cl_flags>(api.clGetDeviceInfo, device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU;
    return is_cpu && platform_name(api, device) == "Portable Computing Language";
}

// PoCL makes no image over a sub-buffer. But on a CPU it maps a buffer in place, and uses host memory in
// place. So a second whole buffer can cover the same bytes. Null on any other driver.
inline cl_mem whole_buffer_over(const Api &api, const Memory &part) {
    cl_context context = part.lease->context;
    auto devices = ask_list<cl_device>(api.clGetContextInfo, context, CL_CONTEXT_DEVICES);
    auto is_pocl = [&](cl_device each) { return is_pocl_on_the_cpu(api, each); };
    if (devices.empty() || !std::all_of(devices.begin(), devices.end(), is_pocl)) return nullptr;
    cl_queue queue = api.clCreateCommandQueue(context, devices[0], 0, nullptr);
    if (!queue) return nullptr;
    // A mapping's address is known at once. Waiting for it could mean waiting for the program's work.
    void *host = api.clEnqueueMapBuffer(
        queue, part.base, false, CL_MAP_READ, part.offset, part.size, 0, nullptr, nullptr, nullptr);
    if (host) api.clEnqueueUnmapMemObject(queue, part.base, host, 0, nullptr, nullptr);
    api.clFlush(queue), api.clReleaseCommandQueue(queue);
    cl_flags flags = (part.flags & ~CL_MEM_COPY_HOST_PTR) | CL_MEM_USE_HOST_PTR;
    cl_mem alias = host ? api.clCreateBuffer(context, flags, part.size, host, nullptr) : nullptr;
    if (!alias) return nullptr;
    // The bytes must outlast the work on the alias, even if the pool gives their buffer back.
    using Owner = std::pair<const Api *, cl_mem>;
    auto release = [](cl_mem, void *data) {
        std::unique_ptr<Owner> owner((Owner *)data);
        owner->first->clReleaseMemObject(owner->second);
    };
    api.clRetainMemObject(part.base);
    api.clSetMemObjectDestructorCallback(alias, release, new Owner(&api, part.base));
    return alias;
}

// `create(description, &code)` makes the image.
template <class Create>
cl_mem create_image(
    const Api &api, cl_context context, const cl_image_desc *given, cl_int *status, Create create) {
    if (!given || !given->parent) {
        return create_plain(api, {context}, status, [&](cl_int *code) { return create(given, code); });
    }
    auto parent = copy_of_record(given->parent);
    if (!parent) return create(given, status);
    auto create_over = [&](cl_mem buffer, cl_int *code) {
        cl_image_desc description = *given;
        description.parent = buffer;
        return create(&description, code);
    };
    Memory image = child_of(*parent);
    image.is_image = true, image.parent = given->parent;
    cl_mem alias = nullptr;
    bool is_disguised = parent->is_pooled() && (!parent->is_child || parent->may_nest) &&
                        parent->size != ask<size_t>(api.clGetMemObjectInfo, parent->base, CL_MEM_SIZE);
    if (is_disguised) {
        if (cl_int code = try_on_plain_buffer(api, *parent, &image.flags, create_over))
            return fail(status, code);
        if (given->parent != parent->base) alias = whole_buffer_over(api, *parent);
    }
    cl_mem made = create_over(alias ? alias : given->parent, status);
    if (alias) api.clReleaseMemObject(alias);  // The image keeps it.
    if (made) add_memory(api, made, image);
    return made;
}

inline cl_mem on_clCreateImage(
    const Api &api, cl_context context, cl_flags flags, const void *format, const cl_image_desc *given,
    void *host, cl_int *status) {
    return create_image(api, context, given, status, [&](const cl_image_desc *description, cl_int *code) {
        return api.clCreateImage(context, flags, format, description, host, code);
    });
}

inline cl_mem on_clCreateImageWithProperties(
    const Api &api, cl_context context, const cl_flags *properties, cl_flags flags, const void *format,
    const cl_image_desc *given, void *host, cl_int *status) {
    return create_image(api, context, given, status, [&](const cl_image_desc *description, cl_int *code) {
        return api.clCreateImageWithProperties(context, properties, flags, format, description, host, code);
    });
}

}  // namespace observer

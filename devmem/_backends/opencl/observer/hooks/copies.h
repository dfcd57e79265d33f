// The hooks for commands other than kernels. Each checks its range against the size that the program knows,
// as the driver would check it against the real one, and then lets `Call` order it.
#pragma once

#include <array>

#include "holders.h"
#include "../ordering.h"

namespace observer {

// One memory object of a command.
class Operand {
  public:
    Operand(Call &call, cl_mem handle, bool writes) : whole(handle) {
        Locked locked;
        Memory *memory = find_memory(handle);
        if (!memory) {
            if (auto freed = find_freed(handle)) call.freed = freed->lease;
            return;
        }
        call.touch(memory->lease, writes);
        call.operands[writes] = memory->lease;
        if (!memory->is_pooled() || memory->is_image || memory->lease->has_ended) return;
        size = memory->size, whole = memory->base, offset = memory->offset;
        limits_the_host = memory->flags & CL_MEM_HOST_ACCESS;
    }

    bool fits(size_t start, size_t count) const { return !size || (start <= size && count <= size - start); }

    bool fits(Sizes origin, Sizes region, size_t row_pitch, size_t slice_pitch) const {
        if (!size || !origin || !region || !region[0] || !region[1] || !region[2]) return true;
        // As doubles, which cannot wrap around, and are exact for any size that could fit.
        double row = double(row_pitch ? row_pitch : region[0]);
        double slice = slice_pitch ? double(slice_pitch) : row * double(region[1]);
        auto last = [&](int axis) { return double(origin[axis]) + double(region[axis] - 1); };
        return last(2) * slice + last(1) * row + last(0) < double(size);
    }

    bool fits_pixels(const Api &api, size_t start, cl_mem image, Sizes region) const {
        if (!size || !region) return true;
        double pixel = double(ask<size_t>(api.clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE));
        return double(start) + pixel * double(region[0]) * double(region[1]) * double(region[2]) <=
               double(size);
    }

    // PoCL 3 crashes in a rectangle or image copy with a sub-buffer, and rusticl fails one. So where devmem's
    // handle is a sub-buffer, those commands go to the whole buffer, from this offset.
    cl_mem whole;
    size_t offset = 0;

    Sizes shifted(Sizes origin) {
        if (!origin) return nullptr;
        moved = {origin[0] + offset, origin[1], origin[2]};
        return moved.data();
    }

    // The whole buffer has none of the handle's limits on the host's access, so the handle itself must be
    // used.
    void keep_host_limits(cl_mem handle) {
        if (limits_the_host) whole = handle, offset = 0;
    }

  private:
    size_t size = 0;  // 0 where the driver's own check is enough.
    bool limits_the_host = false;
    std::array<size_t, 3> moved;
};

inline cl_int on_clEnqueueReadBuffer(
    const Api &api, cl_queue queue, cl_mem source, cl_bool blocks, size_t start, size_t count, void *host,
    EVENTS) {
    Call call(api, queue, WAITS);
    if (!Operand(call, source, READS).fits(start, count)) return CL_INVALID_VALUE;
    return call.run(blocks, [&](EVENTS) {
        return api.clEnqueueReadBuffer(queue, source, blocks, start, count, host, WAITS);
    });
}

inline cl_int on_clEnqueueWriteBuffer(
    const Api &api, cl_queue queue, cl_mem target, cl_bool blocks, size_t start, size_t count,
    const void *host, EVENTS) {
    Call call(api, queue, WAITS);
    if (!Operand(call, target, WRITES).fits(start, count)) return CL_INVALID_VALUE;
    // A blocking write promises only that the host's bytes have been read. It may still be on its way.
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueWriteBuffer(queue, target, blocks, start, count, host, WAITS);
    });
}

inline cl_int on_clEnqueueCopyBuffer(
    const Api &api, cl_queue queue, cl_mem source, cl_mem target, size_t from, size_t to, size_t count,
    EVENTS) {
    Call call(api, queue, WAITS);
    if (!Operand(call, source, READS).fits(from, count)) return CL_INVALID_VALUE;
    if (!Operand(call, target, WRITES).fits(to, count)) return CL_INVALID_VALUE;
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueCopyBuffer(queue, source, target, from, to, count, WAITS);
    });
}

inline cl_int on_clEnqueueFillBuffer(
    const Api &api, cl_queue queue, cl_mem target, const void *pattern, size_t length, size_t start,
    size_t count, EVENTS) {
    Call call(api, queue, WAITS);
    if (!Operand(call, target, WRITES).fits(start, count)) return CL_INVALID_VALUE;
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueFillBuffer(queue, target, pattern, length, start, count, WAITS);
    });
}

inline cl_int on_clEnqueueReadBufferRect(
    const Api &api, cl_queue queue, cl_mem handle, cl_bool blocks, Sizes origin, Sizes host_origin,
    Sizes region, size_t row, size_t slice, size_t host_row, size_t host_slice, void *host, EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, handle, READS);
    if (!source.fits(origin, region, row, slice)) return CL_INVALID_VALUE;
    source.keep_host_limits(handle);
    return call.run(blocks, [&](EVENTS) {
        return api.clEnqueueReadBufferRect(
            queue, source.whole, blocks, source.shifted(origin), host_origin, region, row, slice, host_row,
            host_slice, host, WAITS);
    });
}

inline cl_int on_clEnqueueWriteBufferRect(
    const Api &api, cl_queue queue, cl_mem handle, cl_bool blocks, Sizes origin, Sizes host_origin,
    Sizes region, size_t row, size_t slice, size_t host_row, size_t host_slice, const void *host, EVENTS) {
    Call call(api, queue, WAITS);
    Operand target(call, handle, WRITES);
    if (!target.fits(origin, region, row, slice)) return CL_INVALID_VALUE;
    target.keep_host_limits(handle);
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueWriteBufferRect(
            queue, target.whole, blocks, target.shifted(origin), host_origin, region, row, slice, host_row,
            host_slice, host, WAITS);
    });
}

inline cl_int on_clEnqueueCopyBufferRect(
    const Api &api, cl_queue queue, cl_mem from_handle, cl_mem to_handle, Sizes from, Sizes to, Sizes region,
    size_t from_row, size_t from_slice, size_t to_row, size_t to_slice, EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, from_handle, READS), target(call, to_handle, WRITES);
    if (!source.fits(from, region, from_row, from_slice)) return CL_INVALID_VALUE;
    if (!target.fits(to, region, to_row, to_slice)) return CL_INVALID_VALUE;
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueCopyBufferRect(
            queue, source.whole, target.whole, source.shifted(from), target.shifted(to), region, from_row,
            from_slice, to_row, to_slice, WAITS);
    });
}

inline cl_int on_clEnqueueCopyBufferToImage(
    const Api &api, cl_queue queue, cl_mem handle, cl_mem image, size_t start, Sizes origin, Sizes region,
    EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, handle, READS), target(call, image, WRITES);
    if (!source.fits_pixels(api, start, image, region)) return CL_INVALID_VALUE;
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueCopyBufferToImage(
            queue, source.whole, image, start + source.offset, origin, region, WAITS);
    });
}

inline cl_int on_clEnqueueCopyImageToBuffer(
    const Api &api, cl_queue queue, cl_mem image, cl_mem handle, Sizes origin, Sizes region, size_t start,
    EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, image, READS), target(call, handle, WRITES);
    if (!target.fits_pixels(api, start, image, region)) return CL_INVALID_VALUE;
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueCopyImageToBuffer(
            queue, image, target.whole, origin, region, start + target.offset, WAITS);
    });
}

inline cl_int on_clEnqueueReadImage(
    const Api &api, cl_queue queue, cl_mem image, cl_bool blocks, Sizes origin, Sizes region, size_t row,
    size_t slice, void *host, EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, image, READS);
    return call.run(blocks, [&](EVENTS) {
        return api.clEnqueueReadImage(queue, image, blocks, origin, region, row, slice, host, WAITS);
    });
}

inline cl_int on_clEnqueueWriteImage(
    const Api &api, cl_queue queue, cl_mem image, cl_bool blocks, Sizes origin, Sizes region, size_t row,
    size_t slice, const void *host, EVENTS) {
    Call call(api, queue, WAITS);
    Operand target(call, image, WRITES);
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueWriteImage(queue, image, blocks, origin, region, row, slice, host, WAITS);
    });
}

inline cl_int on_clEnqueueCopyImage(
    const Api &api, cl_queue queue, cl_mem from_image, cl_mem to_image, Sizes from, Sizes to, Sizes region,
    EVENTS) {
    Call call(api, queue, WAITS);
    Operand source(call, from_image, READS), target(call, to_image, WRITES);
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueCopyImage(queue, from_image, to_image, from, to, region, WAITS);
    });
}

inline cl_int on_clEnqueueFillImage(
    const Api &api, cl_queue queue, cl_mem image, const void *colour, Sizes origin, Sizes region, EVENTS) {
    Call call(api, queue, WAITS);
    Operand target(call, image, WRITES);
    return call.run(
        false, [&](EVENTS) { return api.clEnqueueFillImage(queue, image, colour, origin, region, WAITS); });
}

// `map(wait_count, wait_list, event, &code)` gives the address.
template <class Map>
void *run_map(Call &call, cl_mem handle, cl_bool blocks, cl_int *status, Map map) {
    void *address = nullptr;
    cl_int result = call.run(blocks, [&](EVENTS) {
        cl_int code = CL_SUCCESS;
        address = map(WAITS, &code);
        return code;
    });
    if (result == CL_SUCCESS) note_mapping(handle);
    if (status) *status = result;
    return address;
}

inline void *on_clEnqueueMapBuffer(
    const Api &api, cl_queue queue, cl_mem handle, cl_bool blocks, cl_flags flags, size_t start, size_t count,
    EVENTS, cl_int *status) {
    Call call(api, queue, WAITS);
    if (!Operand(call, handle, flags != CL_MAP_READ).fits(start, count))
        return fail(status, CL_INVALID_VALUE);
    return run_map(call, handle, blocks, status, [&](EVENTS, cl_int *code) {
        return api.clEnqueueMapBuffer(queue, handle, blocks, flags, start, count, WAITS, code);
    });
}

inline void *on_clEnqueueMapImage(
    const Api &api, cl_queue queue, cl_mem image, cl_bool blocks, cl_flags flags, Sizes origin, Sizes region,
    size_t *row, size_t *slice, EVENTS, cl_int *status) {
    Call call(api, queue, WAITS);
    Operand mapped(call, image, flags != CL_MAP_READ);
    return run_map(call, image, blocks, status, [&](EVENTS, cl_int *code) {
        return api.clEnqueueMapImage(queue, image, blocks, flags, origin, region, row, slice, WAITS, code);
    });
}

inline cl_int on_clEnqueueUnmapMemObject(
    const Api &api, cl_queue queue, cl_mem handle, void *address, EVENTS) {
    Call call(api, queue, WAITS);
    Operand mapped(call, handle, WRITES);
    cl_int status =
        call.run(false, [&](EVENTS) { return api.clEnqueueUnmapMemObject(queue, handle, address, WAITS); });
    if (status == CL_SUCCESS) note_unmapping(api, handle);
    return status;
}

inline cl_int on_clEnqueueMigrateMemObjects(
    const Api &api, cl_queue queue, cl_uint count, const cl_mem *handles, cl_flags flags, EVENTS) {
    Call call(api, queue, WAITS);
    for (cl_uint index = 0; handles && index < count; index++) Operand moved(call, handles[index], WRITES);
    return call.run(
        false, [&](EVENTS) { return api.clEnqueueMigrateMemObjects(queue, count, handles, flags, WAITS); });
}

inline cl_int on_clEnqueueNativeKernel(
    const Api &api, cl_queue queue, void (*function)(void *), void *arguments, size_t size, cl_uint count,
    const cl_mem *handles, const void **places, EVENTS) {
    Call call(api, queue, WAITS);
    for (cl_uint index = 0; handles && index < count; index++) Operand used(call, handles[index], WRITES);
    return call.run(false, [&](EVENTS) {
        return api.clEnqueueNativeKernel(queue, function, arguments, size, count, handles, places, WAITS);
    });
}

}  // namespace observer

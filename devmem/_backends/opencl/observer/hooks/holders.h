// Counts who holds each memory object, and knows when the driver has freed it.
#pragma once

#include "../notices.h"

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

// These two are called under the lock too.

inline void mark_freed(cl_mem handle, const std::shared_ptr<Memory> &memory) {
    if (memory->is_freed) return;
    memory->is_freed = true;
    records.memory[handle] = memory;
    // Its record stays, to refuse a call with the old handle. New objects mostly take over those addresses.
    if (records.memory.size() < records.sweep_at) return;
    for (auto each = records.memory.begin(); each != records.memory.end();) {
        bool is_over = each->second->is_freed && !each->second->lease->is_backlogged && each->first != handle;
        each = is_over ? records.memory.erase(each) : std::next(each);
    }
    records.sweep_at = 2 * records.memory.size() + MIN_FREED_RECORDS;
}

inline void set_backlogged(Lease &lease, bool is_backlogged) {
    if (lease.is_backlogged == is_backlogged) return;
    lease.is_backlogged = is_backlogged;
    for (Backlog *each : {&records.backlog, &records.backlog_by_line[lease.made_at]}) {
        each->nbytes = is_backlogged ? each->nbytes + lease.nbytes : each->nbytes - lease.nbytes;
        each->most = std::max(each->most, each->nbytes);
    }
}

// The driver has really freed it. If it still has holders, code that the observer cannot see has released it.
// This may run on a driver's thread, at any time.
inline void on_destroyed(cl_mem handle, void *) {
    if (records.is_passive) return;
    std::shared_ptr<Lease> unheld;
    {
        Locked locked;
        auto *found = find(records.memory, handle);
        if (!found) return;
        std::shared_ptr<Memory> memory = *found;
        if (memory->holders) memory->holders = 1, unheld = remove_holder(handle, *memory);
        if (memory->is_pooled()) {
            records.memory.erase(handle);
        } else {
            if (!memory->is_child) set_backlogged(*memory->lease, false);
            mark_freed(handle, memory);
        }
    }
    if (unheld) tell_unheld(nullptr, unheld);
}

// The driver has made a memory object, perhaps at the address of one that was freed.
inline void forget_freed(cl_mem handle) {
    Locked locked;
    auto found = records.memory.find(handle);
    if (found == records.memory.end() || !found->second->is_freed) return;
    set_backlogged(*found->second->lease, false);
    records.memory.erase(found);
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
    if (status != CL_SUCCESS) return status;
    forget_freed(handle);  // Code that the observer cannot see has made a new object there.
    Locked locked;
    if (Memory *memory = find_memory(handle)) add_holder(*memory);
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

// The program is giving up its last reference to some plain memory. If the driver counts others, they may be
// those of code that the observer cannot see. The handle is then good until `on_destroyed`.
inline void note_last_release(const Api &api, cl_mem handle, const std::shared_ptr<Memory> &memory) {
    bool is_the_last = ask<cl_uint>(api.clGetMemObjectInfo, handle, CL_MEM_REFERENCE_COUNT) == 1;
    Locked locked;
    if (!memory->is_child && !memory->lease->holders) set_backlogged(*memory->lease, true);
    if (is_the_last) mark_freed(handle, memory);
}

inline cl_int on_clReleaseMemObject(const Api &api, cl_mem handle) {
    std::shared_ptr<Lease> unheld, parents, overreleased;
    std::shared_ptr<Memory> plain;
    {
        Locked locked;
        Memory *memory = find_memory(handle);
        if (memory && memory->holders > memory->mappings) {
            bool is_last = memory->holders == 1;
            if (is_last && !memory->is_pooled()) plain = records.memory[handle];
            if (is_last && memory->is_pooled() && memory->is_sub_buffer()) parents = memory->lease;
            unheld = remove_holder(handle, *memory);
        } else if (memory && memory->base && !memory->is_child) {
            overreleased = memory->lease;  // It would take away the pool's own reference.
        } else if (auto freed = find_freed(handle)) {
            overreleased = freed->lease;
        }
    }
    if (overreleased) return refuse(api, overreleased, Misuse::RELEASE);
    if (plain) note_last_release(api, handle, plain);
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

}  // namespace observer

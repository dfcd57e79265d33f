// What devmem's pool asks of the observer, for each of its cached buffers.
#pragma once

#include "hooks/table.h"

namespace observer {

// The pool's view of one whole buffer. Python calls its methods with the GIL held, and they never call
// Python.
class PooledBuffer {
  public:
    cl_mem base = nullptr;
    cl_context context = nullptr;
    cl_device device = nullptr;  // Null unless the context has several.
    // The latest. It outlasts its owner, to tell the next one what to wait for.
    std::shared_ptr<Lease> lease;

    // A new owner begins. `handle` is `base`, or under the sanitizer a sub-buffer from `offset`.
    // The owner holds it until `disown`.
    void open(
        cl_mem handle, size_t offset, size_t nbytes, cl_flags flags, cl_queue own_queue, int made_at,
        bool may_spill, void *keepalive) {
        auto fresh = std::make_shared<Lease>();
        fresh->is_pooled = true, fresh->holders = 1, fresh->keepalive = keepalive;
        fresh->context = context, fresh->device = device, fresh->own_queue = own_queue;
        fresh->nbytes = nbytes, fresh->made_at = made_at, fresh->closed_at = may_spill ? MAY_SPILL : 0;
        Locked locked;
        if (lease) inherit(*fresh, *lease);
        lease = std::move(fresh);
        if (handle != exposed) {
            records.memory.erase(exposed);
            exposed = handle, memory = records.memory[handle] = std::make_shared<Memory>();
        }
        memory->lease = lease, memory->size = nbytes, memory->flags = flags;
        memory->base = base, memory->offset = offset, memory->is_guarded = handle != base;
    }

    // Gives the keepalive if the program holds the memory in no other way.
    void *disown() {
        Locked locked;
        return --lease->holders ? nullptr : std::exchange(lease->keepalive, nullptr);
    }

    void end(int closed_at) {
        if (!lease) return;
        Locked locked;
        lease->has_ended = true, lease->closed_at = closed_at;
    }

    // If it has holders and no keepalive, it takes the caller's reference to this one, and says so.
    bool keep_for_holders(void *keepalive) {
        if (!lease) return false;
        Locked locked;
        if (!lease->holders || lease->keepalive) return false;
        lease->keepalive = keepalive;
        return true;
    }

    // A command that is inside the driver is not yet recorded, so the next lease would not wait for it.
    bool end_if_idle() {
        if (!lease) return true;
        Locked locked;
        if (lease->holders || lease->calls) return false;
        lease->has_ended = true;
        return true;
    }

    // Whether a new owner can have it without anyone waiting. Work on `own_queue` does not count, as the new
    // owner's will follow it. But the new owner may use another queue first, which then has to wait for that
    // work, and would wait for good behind a user event that the program sets only afterwards. So while one
    // is open, the exception is made only if the program has named the queue.
    bool is_free_for(cl_queue own_queue, bool is_named, bool may_wait) {
        if (!lease) return true;
        Commands pending;
        {
            Locked locked;
            if (memory->holders || lease->calls) return false;
            if (may_wait) return true;
            bool may_hang = any_user_event_is_open && !is_named && has_open_user_event(context);
            lease->list_all_for(may_hang ? nullptr : own_queue, pending);
        }
        return std::all_of(pending.begin(), pending.end(), [](auto &each) {
            return each->poll() || (each->flush(), false);
        });
    }

    // The commands on it that are not done. They are flushed, so that they can be waited for.
    Commands unfinished() {
        Commands found;
        if (!lease) return found;
        tidy(*lease);
        {
            Locked locked;
            lease->list_all_for(nullptr, found);
        }
        for (auto &each : found) each->flush();
        return found;
    }

    // It goes back to the driver. A kernel may keep the lease, which must then keep no queue or event.
    void forget() {
        if (!lease || records.is_passive) return;
        Locked locked;
        records.memory.erase(exposed);
        lease->first = lease->programs = {}, lease->visitors = {}, lease->busy_children = {};
        lease = nullptr, memory = nullptr, exposed = nullptr;
    }

  private:
    static void inherit(Lease &heir, Lease &old) {
        heir.first = std::move(old.first);
        heir.first.drop_done();
        for (auto &each : old.programs.entries) {
            // The old owner's commands were all enqueued after those that it had inherited itself.
            if (!each.command->is_done) heir.first.add(each.command, true, old.began_at);
        }
        heir.busy_children.swap(old.busy_children);
        heir.began_at = records.clock;
        heir.programs.entries.swap(old.programs.entries);  // For the room in it.
        heir.programs.entries.clear();
        old.first = {}, old.visitors.clear();
    }

    cl_mem exposed = nullptr;
    std::shared_ptr<Memory> memory;
};

// One of devmem's own transfers, on a queue that runs in order.
inline bool copy_now(
    cl_queue queue, cl_mem buffer, void *host, size_t offset, size_t nbytes, bool is_upload) {
    const Api &api = *attachment.pyopencl;
    this_thread.devmem_calls++;
    cl_int status =
        is_upload
            ? on_clEnqueueWriteBuffer(api, queue, buffer, true, offset, nbytes, host, 0, nullptr, nullptr)
            : on_clEnqueueReadBuffer(api, queue, buffer, true, offset, nbytes, host, 0, nullptr, nullptr);
    this_thread.devmem_calls--;
    return status == CL_SUCCESS;
}

// A read that goes straight to the driver, and so waits for no work on the buffer.
inline bool read_unordered(cl_queue queue, cl_mem buffer, void *host, size_t offset, size_t nbytes) {
    const Api &api = *attachment.pyopencl;
    return api.clEnqueueReadBuffer(queue, buffer, true, offset, nbytes, host, 0, nullptr, nullptr) ==
           CL_SUCCESS;
}

inline void allow_nesting(cl_mem view) {
    Locked locked;
    if (Memory *memory = find_memory(view)) memory->may_nest = true;
}

// A borrowed reference to the keepalive of the memory under a handle, or null. The caller has the GIL,
// without which no keepalive is let go.
inline void *keepalive_of(cl_mem handle) {
    Locked locked;
    Memory *memory = find_memory(handle);
    if (memory) return memory->lease ? memory->lease->keepalive : nullptr;
    auto *svm = find(records.svm, (void *)handle);
    return svm ? (*svm)->keepalive : nullptr;
}

inline void *keepalive_of(Lease &lease) {
    Locked locked;
    return lease.keepalive;
}

inline cl_mem retain_for_the_program(const Api &api, cl_mem handle) {
    return on_clRetainMemObject(api, handle), handle;
}

// The queues of a context that may have work on devmem's memory.
inline std::vector<std::shared_ptr<Queue>> busy_queues(cl_context context) {
    std::vector<std::shared_ptr<Queue>> found;
    Locked locked;
    for (auto &[handle, known] : records.queues) {
        auto queue = known.held.lock();
        if (queue && queue->context == context) found.push_back(queue);
    }
    return found;
}

// The most references to a queue that the observer can be the cause of: its own, and one for each of its
// events.
inline long references_to(cl_queue queue) {
    Locked locked;
    KnownQueue *known = find(records.queues, queue);
    long commands = known ? known->held.use_count() : 0;
    return commands ? commands + 1 : 0;
}

inline bool may_be_waiting_for_the_program(cl_context context) {
    Locked locked;
    return has_open_user_event(context);
}

inline bool is_devmems_context(cl_context context) {
    Locked locked;
    return records.devmems_contexts.count(context);
}

}  // namespace observer

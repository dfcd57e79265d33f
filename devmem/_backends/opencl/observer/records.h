// What the observer knows. All of it is read and changed only under the lock.
#pragma once

#include <list>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "work.h"

namespace observer {

struct Lease;

// A queue other than a buffer's own, and the work on the buffer's own queue when it first came.
struct Visitor {
    cl_queue queue;
    uint64_t serial;
    Work comes_after;
};

// A sub-buffer that the program has released while the driver was still using it. If the driver's own thread
// drops the last reference just as the parent is used, PoCL 7 aborts. So that reference is kept for a while.
struct BusyChild : DriverObject {
    const Api &api;
    cl_mem handle;

    BusyChild(const Api &api, cl_mem handle) : api(api), handle(handle) {}
    ~BusyChild() override { api.clReleaseMemObject(handle); }
    bool is_idle() const { return ask<cl_uint>(api.clGetMemObjectInfo, handle, CL_MEM_REFERENCE_COUNT) <= 1; }
};

// One call in a Python stack. The names are copied, as the code may be gone by the time that they are read.
struct Line {
    std::u32string file, function;
    int number;
};

// What a refused call would have done.
enum class Misuse { NONE, USE_AFTER_FREE, OTHER_CONTEXT, RELEASE };

constexpr cl_int OVER_LIMIT = 1;  // In place of a driver's code, for a request that devmem's limit refused.

// Something that Python must hear of. See notices.h.
struct Notice {
    enum Kind { MEMORY_MADE, CONTEXT_MADE, UNHELD, MOVED, FAILED, REFUSED, PROGRAM_HAS_NEW_CONTEXT };

    Kind kind;
    std::shared_ptr<Lease> lease;
    const Api *api = nullptr;
    cl_context context = nullptr;
    cl_device device = nullptr;
    size_t nbytes = 0;
    cl_int code = CL_SUCCESS;
    Misuse misuse = Misuse::NONE;
    std::vector<Line> lines;
    int64_t invocation = 0;  // A number for the call from Python that it happened in. 0 if that is not known.
};

constexpr int MAY_SPILL = -1;  // In place of the closing line, while a buffer is open in a pool that spills.

// One owner's time with some memory. A pooled buffer has many owners in turn, and each gets a new lease. So a
// kernel's argument, which refers to the lease, shows whether its owner has gone.
struct Lease {
    // The memory objects over it that the program holds, and one more while a `Buffer` is open over it.
    int holders = 0;
    void *keepalive = nullptr;  // A Python object. It is let go when there are no more holders.
    cl_context context = nullptr;
    cl_device device = nullptr;   // Where it is counted. Null unless its context has several devices.
    bool is_unannounced = false;  // Whether the notice of its making still waits,
    std::list<Notice>::iterator announcement;  // and if so, where,
    uint64_t announced_at = 0;                 // and since when.
    bool is_backlogged = false;                // Whether it was released, and the driver still keeps it.
    size_t nbytes = 0;
    int made_at = 0, closed_at = 0;  // Numbers of source lines. The second may also be `MAY_SPILL`.

    // The rest is only for devmem's own memory.
    bool is_pooled = false;
    bool has_ended = false;
    int calls = 0;  // Commands that are inside the driver now, and so are not yet recorded.
    cl_queue own_queue = nullptr;
    Work first;     // What every command comes after: devmem's own work, and that of earlier owners.
    Work programs;  // The program's commands.
    std::vector<Visitor> visitors;
    std::vector<std::shared_ptr<BusyChild>> busy_children;
    uint64_t began_at = 0;  // On the clock of the records.
    size_t tidy_at = 16;

    size_t record_count() const {
        return first.entries.size() + programs.entries.size() + visitors.size() + busy_children.size();
    }

    void list_all_for(cl_queue queue, Commands &found) const {
        first.list_for(queue, found);
        programs.list_for(queue, found);
    }
};

// A buffer, a sub-buffer or an image.
struct Memory {
    std::shared_ptr<Lease> lease;
    int holders = 0;  // The program's references and mappings. The pool's own reference is not one of them.
    int mappings = 0;
    bool is_child = false;  // A sub-buffer or an image that the program made over another memory object.
    bool is_image = false;
    bool is_freed = false;    // It is plain memory, and is known to be gone.
    bool is_guarded = false;  // A sub-buffer between guard bytes, which passes for a whole buffer.
    bool may_nest = false;    // A view's sub-buffer, of which the program may take sub-buffers in turn.

    // How devmem's memory looks to the program, and where it really lies.
    size_t size = 0;
    cl_flags flags = 0;
    cl_mem parent = nullptr;
    size_t origin = 0;  // Within `parent`.
    cl_mem base = nullptr;
    size_t offset = 0;  // Within `base`, which is the pool's whole buffer.

    bool is_pooled() const { return lease && lease->is_pooled; }
    bool is_sub_buffer() const { return is_child && !is_image; }
    bool is_released_child() const { return is_child && !holders; }
};

struct Argument {
    std::shared_ptr<Memory> memory;
    std::shared_ptr<Lease> lease;
};

constexpr int UNCOUNTED = -1;  // The holders of an object that is older than the observer.

struct Kernel {
    int holders = UNCOUNTED;
    std::vector<Argument> arguments;  // By index. Only those that the observer must act on are set.
};

struct KnownQueue {
    int holders = UNCOUNTED;
    uint64_t serial = 0;
    std::weak_ptr<Queue> held;
};

struct UserEvent {
    cl_context context;
    int holders;
};

// Memory that the program has released, and the driver has not yet freed.
struct Backlog {
    size_t nbytes = 0, most = 0;
};

// `devmem run --limit` on one device, and Python's two counts of what is held there. They are read without
// the GIL, and so may be a moment old.
struct Limit {
    int64_t nbytes;
    const int64_t *in_use, *external;
};

constexpr size_t MIN_FREED_RECORDS = 4096;

struct Records {
    uint64_t clock = 0;
    std::unordered_map<cl_mem, std::shared_ptr<Memory>> memory;
    std::unordered_map<cl_kernel, Kernel> kernels;
    std::unordered_map<cl_queue, KnownQueue> queues;
    std::unordered_map<cl_event, UserEvent> open_user_events;
    std::unordered_map<void *, std::shared_ptr<Lease>> svm;
    std::unordered_map<cl_context, std::shared_ptr<Lease>> tracked_contexts;
    std::unordered_set<cl_context> devmems_contexts;
    std::unordered_map<cl_device, Limit> limits;
    size_t sweep_at = MIN_FREED_RECORDS;  // The size of `memory` at which its freed records are dropped.
    Backlog backlog;
    std::unordered_map<int, Backlog> backlog_by_line;
    std::list<Notice> notices;
    // By how much the notices would change the bytes held, the highest that this has been, and when.
    int64_t unread_bytes = 0, unread_peak = 0;
    uint64_t unread_peak_at = 0;

    // These may be read without the lock.
    std::atomic<bool> is_passive{false};  // In a forked child, where a driver must not be called.
    std::atomic<bool> is_tracking{false};
    std::atomic<bool> has_notices{false};
    std::atomic<bool> has_unseen_makers{false};
    std::atomic<int64_t> *launch_count = nullptr;  // It is set before any hook can run.
};

inline Records &records = *new Records;

template <class Map>
typename Map::mapped_type *find(Map &map, typename Map::key_type key) {
    auto found = map.find(key);
    return found == map.end() ? nullptr : &found->second;
}

inline Queue::~Queue() {
    {
        Locked locked;
        KnownQueue *known = find(records.queues, handle);
        if (known && !known->holders && known->held.expired()) records.queues.erase(handle);
    }
    api.clReleaseCommandQueue(handle);
}

inline Memory *find_memory(cl_mem handle) {
    auto *found = find(records.memory, handle);
    return found && !(*found)->is_freed ? found->get() : nullptr;
}

// The record of a freed object at this address, if it is sure that no other has been made there since.
inline std::shared_ptr<Memory> find_freed(cl_mem handle) {
    auto *found = records.is_tracking && !records.has_unseen_makers ? find(records.memory, handle) : nullptr;
    return found && (*found)->is_freed ? *found : nullptr;
}

// Whether queued work may be waiting for the program itself.
inline bool has_open_user_event(cl_context context) {
    for (auto &[event, open] : records.open_user_events) {
        if (open.context == context) return true;
    }
    return false;
}

}  // namespace observer

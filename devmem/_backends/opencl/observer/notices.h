// How the observer tells Python what it has seen.
//
// A hook may run in any thread, without the GIL, and inside a library that holds a lock of its own. So it
// only adds a notice to a list, which Python reads before it grows a pool or reports a figure. The exception
// is a call that PyOpenCL makes with the GIL held. There Python is told at once, and may refuse or replace an
// allocation.
#pragma once

#include "frames.h"
#include "records.h"

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

namespace observer {

// Python's side. The functions are set once, before any hook can run.
struct Listener {
    void (*hear)(Notice &) = nullptr;
    // Gives a buffer to use in place of a new plain one, or null to keep that. Sets `*status` to refuse it.
    cl_mem (*admit)(Notice &, cl_flags, bool is_replaceable, void *content, cl_int *status) = nullptr;
    std::atomic<bool> is_exiting{false};
};

inline Listener listener;

constexpr size_t MAX_LINES = 128, MAX_NOTICES = 4096;

inline bool may_call_python(const Api &api) {
    return api.is_pyopencl && !Py_IsFinalizing() && PyGILState_Check();
}

inline std::u32string copy_text(PyObject *text) {
    std::u32string copy(PyUnicode_GET_LENGTH(text), U'\0');
    for (size_t index = 0; index < copy.size(); index++) copy[index] = PyUnicode_READ_CHAR(text, index);
    return copy;
}

// The Python calls that this thread is in, innermost first. At exit, Python frees the frames of daemon
// threads.
inline std::vector<Line> calling_lines() {
    std::vector<Line> lines;
    PyThreadState *thread = listener.is_exiting ? nullptr : PyGILState_GetThisThreadState();
    if (!thread) return lines;
    for (FrameCursor frame(thread); !frame.at_end() && lines.size() < MAX_LINES; frame.advance()) {
        PyCodeObject *code = frame.code();
        lines.push_back(
            {copy_text(code->co_filename), copy_text(code->co_name), std::max(line_of(frame), 0)});
    }
    return lines;
}

// Call it under the lock.
inline void post(Notice notice) {
    Lease *lease = notice.lease.get();
    // While nobody reads the list, memory that came and went is left out, so that a loop cannot fill it.
    if (records.notices.size() >= MAX_NOTICES) {
        if (notice.kind == Notice::UNHELD && lease->is_unannounced) {
            lease->is_unannounced = false;
            records.notices.erase(lease->announcement);
            return;
        }
        if (notice.kind >= Notice::MOVED) return;
    }
    auto position = records.notices.insert(records.notices.end(), std::move(notice));
    if (position->kind <= Notice::CONTEXT_MADE) lease->is_unannounced = true, lease->announcement = position;
    records.has_notices = true;
}

inline bool take_notice(Notice &oldest) {
    Locked locked;
    if (records.notices.empty()) return false;
    oldest = std::move(records.notices.front());
    if (oldest.kind <= Notice::CONTEXT_MADE) oldest.lease->is_unannounced = false;
    records.notices.pop_front();
    records.has_notices = !records.notices.empty();
    return true;
}

// Tells of something that happened in the calling thread's present line.
inline void tell(const Api &api, Notice notice) {
    if (may_call_python(api)) return listener.hear(notice);
    notice.lines = calling_lines();
    Locked locked;
    post(std::move(notice));
}

// Tells that a lease has lost its last holder. With a null `api`, Python is not called.
inline void tell_unheld(const Api *api, const std::shared_ptr<Lease> &lease) {
    Notice notice{Notice::UNHELD, lease};
    bool is_direct = api && may_call_python(*api);
    {
        Locked locked;
        if (!is_direct || !lease->keepalive) return post(std::move(notice));
    }
    listener.hear(notice);
}

// Gives a lease its keepalive, unless it has one. Says whether it took the caller's reference.
inline bool give_keepalive(Lease &lease, void *keepalive) {
    Locked locked;
    if (lease.keepalive) return false;
    lease.keepalive = keepalive;
    return true;
}

// The caller gets the reference. Null if the lease has none, or has found a holder again.
inline void *take_keepalive(Lease &lease) {
    Locked locked;
    return lease.holders ? nullptr : std::exchange(lease.keepalive, nullptr);
}

// Why this thread's last call was refused. PyOpenCL's error picks it up.
struct Refusal {
    cl_int code;
    size_t nbytes;
    int made_at, closed_at;
};

inline thread_local Refusal last_refusal;

inline cl_int refuse(const Api &api, const std::shared_ptr<Lease> &lease, cl_int code) {
    Locked locked;
    if (api.is_pyopencl) {
        last_refusal = {code, lease->nbytes, lease->made_at, lease->closed_at};
    } else {
        Notice notice{Notice::REFUSED, lease};
        notice.code = code;
        post(std::move(notice));
    }
    return code;
}

inline Refusal take_refusal() { return std::exchange(last_refusal, Refusal{}); }

}  // namespace observer

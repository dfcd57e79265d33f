// How the observer tells Python what it has seen.
//
// A hook may run in any thread, without the GIL, and inside a library that holds a lock of its own. So it
// only adds a notice to a list, which Python reads before it grows a pool or reports a figure. While tracking
// is on, it also asks the main thread to read the list when that next runs Python. The exception is a call
// that PyOpenCL makes with the GIL held. There Python is told at once, and may refuse or replace an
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
    int (*read_notices)(void *) = nullptr;
    unsigned long main_thread = 0;
    std::atomic<bool> is_exiting{false};
    std::atomic<bool> is_summoned{false};  // Whether the main thread has been asked to read the notices.
    // It does so as soon as its call of a C library returns, so this also counts those calls.
    std::atomic<int64_t> invocation{1};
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

inline int64_t change_in_bytes(const Notice &notice) {
    if (notice.kind == Notice::MEMORY_MADE) return int64_t(notice.nbytes);
    return notice.kind == Notice::UNHELD ? -int64_t(notice.lease->nbytes) : 0;
}

// Call it under the lock.
inline void post(Notice notice) {
    Lease *lease = notice.lease.get();
    records.unread_bytes += change_in_bytes(notice);
    // While nobody reads the list, memory that came and went is left out, so that a loop cannot fill it.
    // What was there at the peak stays.
    if (records.notices.size() >= MAX_NOTICES) {
        bool came_and_went = notice.kind == Notice::UNHELD && lease->is_unannounced;
        if (came_and_went && lease->announced_at > records.unread_peak_at) {
            lease->is_unannounced = false;
            records.notices.erase(lease->announcement);
            return;
        }
        if (notice.kind >= Notice::MOVED) return;
    }
    auto position = records.notices.insert(records.notices.end(), std::move(notice));
    if (position->kind <= Notice::CONTEXT_MADE) {
        lease->is_unannounced = true, lease->announcement = position, lease->announced_at = ++records.clock;
    }
    if (records.unread_bytes > records.unread_peak) {
        records.unread_peak = records.unread_bytes, records.unread_peak_at = records.clock;
    }
    records.has_notices = true;
}

inline bool take_notice(Notice &oldest) {
    Locked locked;
    if (records.notices.empty()) return false;
    oldest = std::move(records.notices.front());
    if (oldest.kind <= Notice::CONTEXT_MADE) oldest.lease->is_unannounced = false;
    records.notices.pop_front();
    records.has_notices = !records.notices.empty();
    records.unread_bytes -= change_in_bytes(oldest);
    records.unread_peak = records.has_notices ? records.unread_peak - change_in_bytes(oldest) : 0;
    return true;
}

inline void post_and_summon(Notice notice) {
    {
        Locked locked;
        post(std::move(notice));
    }
    if (!records.is_tracking || listener.is_exiting || listener.is_summoned.exchange(true)) return;
    if (Py_AddPendingCall(listener.read_notices, nullptr) == 0) return;
    listener.invocation++, listener.is_summoned = false;  // Python's list of such calls is full.
}

// PyOpenCL also releases its objects while an exception is on its way, and Python must not run with one set.
inline void tell_at_once(Notice &notice) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    listener.hear(notice);
    PyErr_Restore(kind, error, traceback);
}

// Tells of something that happened in the calling thread's present line.
inline void tell(const Api &api, Notice notice) {
    if (may_call_python(api)) return tell_at_once(notice);
    notice.lines = calling_lines();
    if (PyThread_get_thread_ident() == listener.main_thread) notice.invocation = listener.invocation;
    post_and_summon(std::move(notice));
}

// Tells that a lease has lost its last holder. With a null `api`, Python is not called.
inline void tell_unheld(const Api *api, const std::shared_ptr<Lease> &lease) {
    Notice notice{Notice::UNHELD, lease};
    bool is_direct = api && may_call_python(*api);
    if (is_direct) {
        Locked locked;
        is_direct = lease->keepalive;
    }
    is_direct ? tell_at_once(notice) : post_and_summon(std::move(notice));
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

// The same, whoever holds the lease.
inline void *drop_keepalive(Lease &lease) {
    Locked locked;
    return std::exchange(lease.keepalive, nullptr);
}

// Why this thread's last call was refused. PyOpenCL's error picks it up.
struct Refusal {
    Misuse misuse;
    std::shared_ptr<Lease> lease;
};

inline thread_local Refusal last_refusal;

// Gives the status for a call that does not go to the driver.
inline cl_int refuse(const Api &api, const std::shared_ptr<Lease> &lease, Misuse misuse) {
    Notice notice{Notice::REFUSED, lease, &api};
    notice.misuse = misuse;
    tell(api, std::move(notice));
    if (api.is_pyopencl && misuse == Misuse::RELEASE) return CL_SUCCESS;  // It could only print the error.
    if (api.is_pyopencl) last_refusal = {misuse, lease};
    return misuse == Misuse::OTHER_CONTEXT ? CL_INVALID_CONTEXT : CL_INVALID_MEM_OBJECT;
}

inline Refusal take_refusal() { return std::exchange(last_refusal, Refusal{}); }

}  // namespace observer

// The hooks for contexts, queues and user events.
#pragma once

#include "tracking.h"

namespace observer {

inline cl_context note_new_context(const Api &api, cl_context context) {
    if (!context) return context;
    {
        Locked locked;
        if (this_thread.devmem_calls) {
            records.devmems_contexts.insert(context);
        } else {
            records.devmems_contexts.erase(context);  // The driver has reused the address.
        }
    }
    if (!this_thread.devmem_calls && !records.is_passive && may_call_python(api)) {
        Notice notice{Notice::PROGRAM_HAS_NEW_CONTEXT};
        tell_at_once(notice);
    }
    if (!is_tracked()) return context;
    Notice notice = made_in(api, context, Notice::CONTEXT_MADE, 0);
    {
        Locked locked;
        notice.lease->holders = 1, records.tracked_contexts[context] = notice.lease;
    }
    tell(api, std::move(notice));
    return context;
}

inline cl_context on_clCreateContext(
    const Api &api, const intptr_t *properties, cl_uint count, const cl_device *devices,
    ContextCallback callback, void *data, cl_int *status) {
    return note_new_context(api, api.clCreateContext(properties, count, devices, callback, data, status));
}

inline cl_context on_clCreateContextFromType(
    const Api &api, const intptr_t *properties, cl_flags kind, ContextCallback callback, void *data,
    cl_int *status) {
    return note_new_context(api, api.clCreateContextFromType(properties, kind, callback, data, status));
}

inline cl_int on_clRetainContext(const Api &api, cl_context context) {
    cl_int status = api.clRetainContext(context);
    Locked locked;
    if (auto *lease = status == CL_SUCCESS ? find(records.tracked_contexts, context) : nullptr)
        (*lease)->holders++;
    return status;
}

inline cl_int on_clReleaseContext(const Api &api, cl_context context) {
    std::shared_ptr<Lease> unheld;
    {
        Locked locked;
        auto *lease = find(records.tracked_contexts, context);
        if (lease && !--(*lease)->holders) unheld = *lease, records.tracked_contexts.erase(context);
    }
    cl_int status = api.clReleaseContext(context);
    if (unheld) tell_unheld(&api, unheld);
    return status;
}

inline cl_queue note_new_queue(cl_queue queue) {
    Locked locked;
    if (queue) records.queues[queue] = KnownQueue{1, ++records.clock};
    return queue;
}

inline cl_queue on_clCreateCommandQueue(
    const Api &api, cl_context context, cl_device device, cl_flags properties, cl_int *status) {
    return note_new_queue(api.clCreateCommandQueue(context, device, properties, status));
}

inline cl_queue on_clCreateCommandQueueWithProperties(
    const Api &api, cl_context context, cl_device device, const cl_flags *properties, cl_int *status) {
    return note_new_queue(api.clCreateCommandQueueWithProperties(context, device, properties, status));
}

inline cl_int on_clRetainCommandQueue(const Api &api, cl_queue queue) {
    cl_int status = api.clRetainCommandQueue(queue);
    Locked locked;
    KnownQueue *known = status == CL_SUCCESS ? find(records.queues, queue) : nullptr;
    if (known && known->holders != UNCOUNTED) known->holders++;
    return status;
}

inline cl_int on_clReleaseCommandQueue(const Api &api, cl_queue queue) {
    std::shared_ptr<Queue> held;
    {
        Locked locked;
        if (KnownQueue *known = find(records.queues, queue)) {
            if (known->holders <= 1) held = known->held.lock();
            if (known->holders > 0 && !--known->holders && !held) records.queues.erase(queue);
        }
    }
    // The last release starts a queue's work. While the observer holds the queue, this one is not the last.
    if (held) held->flush();
    return api.clReleaseCommandQueue(queue);
}

// rusticl 22.3 does not wait for work that has been flushed, and devmem flushes queues where the program does
// not. A marker gives the driver something to wait for.
inline cl_int on_clFinish(const Api &api, cl_queue queue) {
    if (has_used_rusticl) api.clEnqueueMarkerWithWaitList(queue, 0, nullptr, nullptr);
    return api.clFinish(queue);
}

inline void note_open_user_event(cl_event event, cl_context context) {
    Locked locked;
    records.open_user_events.try_emplace(event, UserEvent{context, 0}).first->second.holders++;
    any_user_event_is_open = true;
}

inline cl_event on_clCreateUserEvent(const Api &api, cl_context context, cl_int *status) {
    cl_event event = api.clCreateUserEvent(context, status);
    if (event) note_open_user_event(event, context);
    return event;
}

// A user event counts as open until it is set, or until nobody is left who could set it.
inline void change_user_event(cl_event event, int holders, bool is_set) {
    if (!any_user_event_is_open) return;
    Locked locked;
    UserEvent *open = find(records.open_user_events, event);
    if (open && (is_set || !(open->holders += holders))) records.open_user_events.erase(event);
    any_user_event_is_open = !records.open_user_events.empty();
}

inline cl_int on_clSetUserEventStatus(const Api &api, cl_event event, cl_int value) {
    // Update the record before the driver's call. By the time that returns, the event may have been freed,
    // and a new one may have its address.
    change_user_event(event, 0, value <= CL_COMPLETE);
    return api.clSetUserEventStatus(event, value);
}

inline cl_int on_clRetainEvent(const Api &api, cl_event event) {
    change_user_event(event, +1, false);
    return api.clRetainEvent(event);
}

inline cl_int on_clReleaseEvent(const Api &api, cl_event event) {
    change_user_event(event, -1, false);
    return api.clReleaseEvent(event);
}

}  // namespace observer

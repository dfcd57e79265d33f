// Puts one command behind the work that it must follow, and records it.
//
//   - devmem's own commands come after all work on the buffer.
//   - The program's come after devmem's own work on it, and after all work of its earlier owners.
//   - Those from a new queue come after the work that was on the buffer's own queue when the new one first
//     came. A read does not wait for another read.
//
// No other wait is added. A command that touches none of devmem's memory goes to the driver as it is.
#pragma once

#include "notices.h"

namespace observer {

// The observer's reference to a queue, or null if the driver does not know it.
inline std::shared_ptr<Queue> hold_queue(const Api &api, cl_queue handle) {
    auto context = ask<cl_context>(api.clGetCommandQueueInfo, handle, CL_QUEUE_CONTEXT);
    if (!context || api.clRetainCommandQueue(handle) != CL_SUCCESS) return nullptr;
    auto properties = ask<cl_flags>(api.clGetCommandQueueInfo, handle, CL_QUEUE_PROPERTIES);
    auto queue = share(new Queue(api, handle, context, properties));
    Locked locked;
    KnownQueue &known = records.queues[handle];
    if (auto other_threads = known.held.lock()) return other_threads;
    if (!known.serial) known.serial = ++records.clock;
    queue->serial = known.serial, known.held = queue;
    return queue;
}

// Forgets finished commands, idle sub-buffers, and visitors whose queue has gone.
inline void tidy(Lease &lease) {
    Commands commands;
    std::vector<std::shared_ptr<BusyChild>> children;
    {
        Locked locked;
        children.swap(lease.busy_children);
        lease.list_all_for(nullptr, commands);
        for (Visitor &each : lease.visitors) each.comes_after.list_for(nullptr, commands);
    }
    for (auto &each : commands) each->poll();
    auto is_idle = [](auto &child) { return child->is_idle(); };
    children.erase(std::remove_if(children.begin(), children.end(), is_idle), children.end());
    Locked locked;
    lease.busy_children.insert(lease.busy_children.end(), children.begin(), children.end());
    lease.first.drop_done(), lease.programs.drop_done();
    auto has_gone = [](Visitor &visitor) {
        KnownQueue *known = find(records.queues, visitor.queue);
        return !known || known->serial != visitor.serial;
    };
    auto &visitors = lease.visitors;
    visitors.erase(std::remove_if(visitors.begin(), visitors.end(), has_gone), visitors.end());
    for (Visitor &each : visitors) each.comes_after.drop_done();
    lease.tidy_at = 2 * lease.record_count() + 16;
}

constexpr bool READS = false, WRITES = true;

class Call {
  public:
    Call(const Api &api, cl_queue queue, EVENTS)
        : api(api), handle(queue), wait_count(wait_count), wait_list(wait_list), event(event) {}

    // Call it under the lock, for each memory object that the command uses.
    void touch(const std::shared_ptr<Lease> &lease, bool writes) {
        if (!lease || !(lease->is_pooled || lease->device)) return;
        for (Touch &each : touches) {
            if (each.lease == lease) return void(each.writes |= writes);
        }
        touches.reserve(4);  // Most commands then allocate once.
        touches.push_back({lease, writes});
    }

    // `driver(wait_count, wait_list, event)` makes the driver's call. With `is_blocking`, the command is done
    // when that returns.
    template <class Driver>
    cl_int run(bool is_blocking, Driver driver) {
        if (records.is_tracking && (operands[READS] || operands[WRITES])) {
            // Most drivers check a copy's context themselves, but none says which buffer is wrong.
            auto context = ask<cl_context>(api.clGetCommandQueueInfo, handle, CL_QUEUE_CONTEXT);
            for (auto &each : operands) {
                bool is_foreign = each && context && each->context != context;
                if (is_foreign) return refuse(api, each, Misuse::OTHER_CONTEXT);
            }
        }
        if (prepare()) return enqueue(is_blocking, driver);
        return freed ? refuse(api, freed, Misuse::USE_AFTER_FREE) : driver(WAITS);
    }

    // Finds what to wait for. It says no if there is nothing to order, if the call is invalid, which the
    // driver will report, or if it has set `freed` or `foreign`. After a yes, `enqueue` must follow.
    bool prepare() {
        if (freed || foreign || touches.empty() || !wait_count != !wait_list) return false;
        {
            Locked locked;
            KnownQueue *known = find(records.queues, handle);
            if (known && (queue = known->held.lock())) return plan();
        }
        if (!(queue = hold_queue(api, handle))) return false;
        Locked locked;
        return plan();
    }

    template <class Driver>
    cl_int enqueue(bool is_blocking, Driver driver) {
        std::vector<cl_event> all_waits = events_to_wait_for();
        if (!all_waits.empty()) wait_count = cl_uint(all_waits.size()), wait_list = all_waits.data();
        cl_event made = nullptr;
        cl_int status = driver(wait_count, wait_list, is_blocking && !event ? nullptr : &made);
        if (event && made) *event = made;
        std::shared_ptr<Command> command;
        if (status == CL_SUCCESS && !is_blocking && (!event || api.clRetainEvent(made) == CL_SUCCESS)) {
            command = share(new Command(queue, made));
        }
        end(status == CL_SUCCESS, command);
        return status;
    }

    std::shared_ptr<Lease> freed, foreign;  // Memory that has been freed, or is of another context.
    std::shared_ptr<Lease> operands[2];     // Of a copy.

  private:
    struct Touch {
        std::shared_ptr<Lease> lease;
        bool writes;
    };

    bool plan() {
        for (auto &[lease, writes] : touches) {
            if (lease->has_ended) freed = lease;
            if (lease->is_pooled && lease->context != queue->context) foreign = lease;
        }
        if (freed || foreign) return false;
        began = records.clock;
        is_devmems = this_thread.devmem_calls > 0;
        for (auto &[lease, writes] : touches) {
            lease->calls++;
            lease->first.list_for(handle, waits);
            if (is_devmems) {
                lease->programs.list_for(handle, waits);
            } else if (lease->own_queue && lease->own_queue != handle) {
                visitor_of(*lease).comes_after.list_for(handle, waits, !writes);
            }
        }
        return true;
    }

    Visitor &visitor_of(Lease &lease) {
        for (Visitor &each : lease.visitors) {
            if (each.serial == queue->serial) return each;
        }
        Visitor &visitor = lease.visitors.emplace_back(Visitor{handle, queue->serial});
        for (auto &each : lease.programs.entries) {
            if (each.command->queue->handle == lease.own_queue) visitor.comes_after.entries.push_back(each);
        }
        return visitor;
    }

    // The caller's events and ours, or none if we add nothing.
    std::vector<cl_event> events_to_wait_for() {
        std::vector<cl_event> events;
        std::sort(waits.begin(), waits.end());
        waits.erase(std::unique(waits.begin(), waits.end()), waits.end());
        for (auto &each : waits) {
            if (each->poll()) continue;  // Also because a command that failed would make this one fail.
            if (each->queue != queue) each->flush();
            events.push_back(each->event);
        }
        if (!events.empty()) events.insert(events.end(), wait_list, wait_list + wait_count);
        return events;
    }

    void end(bool succeeded, const std::shared_ptr<Command> &command) {
        std::vector<Lease *> untidy;
        {
            Locked locked;
            if (command) command->recorded_at = ++records.clock;
            for (auto &[lease, writes] : touches) {
                lease->calls--;
                if (succeeded) record(lease, command, writes);
                if (lease->record_count() >= lease->tidy_at) untidy.push_back(lease.get());
            }
        }
        for (Lease *each : untidy) tidy(*each);
    }

    void record(const std::shared_ptr<Lease> &lease, const std::shared_ptr<Command> &command, bool writes) {
        if (lease->device && lease->device != queue->device) {
            lease->device = queue->device;
            post({Notice::MOVED, lease, &api, lease->context, queue->device});
        }
        if (!lease->is_pooled) return;
        if (is_devmems && !command) {  // It is done, and it came after all that work.
            lease->first.drop_recorded_until(began);
            lease->programs.drop_recorded_until(began);
        }
        if (command) (is_devmems ? lease->first : lease->programs).add(command, writes || is_devmems, began);
    }

    const Api &api;
    cl_queue handle;
    cl_uint wait_count;
    const cl_event *wait_list;
    cl_event *event;
    std::vector<Touch> touches;
    std::shared_ptr<Queue> queue;
    Commands waits;
    uint64_t began = 0;
    bool is_devmems = false;
};

}  // namespace observer

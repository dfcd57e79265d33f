/* An event holds the mark of its latest record. A wait takes a copy of that mark, so recording the
 * event again, or destroying it, leaves earlier waits as they were. */
#include "standin.h"

struct CUevent_st {
    int device;
    unsigned flags;
    Mark mark;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    ENTER(FALLIBLE);
    *event = new_zeroed(sizeof **event);
    (*event)->device = current_device;
    (*event)->flags = flags;
    counters.events++;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER(PLAIN);
    free(event);
    counters.events--;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    ENTER(FALLIBLE);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (event->device != stream->device)
        return cudaErrorInvalidResourceHandle;
    event->mark = submit(stream, NULL, NULL);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
    return cudaEventRecord(event, handle);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    ENTER(FALLIBLE);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    submit_wait(stream, event->mark);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER(FALLIBLE);
    return reached(event->mark) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER(FALLIBLE);
    counters.syncs++;
    finish(event->mark);
    return cudaSuccess;
}

static bool has_time(cudaEvent_t event) {
    return event->mark.stream != NULL && !(event->flags & cudaEventDisableTiming);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    ENTER(FALLIBLE);
    if (!has_time(start) || !has_time(end) || start->device != end->device)
        return cudaErrorInvalidResourceHandle;
    if (!reached(start->mark) || !reached(end->mark))
        return cudaErrorNotReady;
    *milliseconds = 0;
    return cudaSuccess;
}

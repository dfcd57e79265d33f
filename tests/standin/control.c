/* The way into every call, and the counters and faults that tests control. */
#include "standin.h"

Counters counters;
size_t capacity = (size_t)8 << 30;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread bool in_host_function;

static bool initialised;
static bool forked;
static cudaError_t sticky_error;
static cudaError_t fault_error;
static size_t calls_until_fault;

/* CUDA is lost to a child only if the parent had started to use it. */
static void after_fork_in_child(void) {
    forked = initialised;
    /* The thread that held the lock, if one did, does not exist in the child. */
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

cudaError_t enter(CallKind kind) {
    pthread_mutex_lock(&lock);
    if (kind == CONTROL)
        return cudaSuccess;
    if (forked)
        return cudaErrorInitializationError;
    initialised = true;
    if (kind == QUERY)
        return cudaSuccess;
    /* CUDA forbids this, and a call that waited would wait for its own caller. */
    if (in_host_function)
        return cudaErrorNotPermitted;
    if (sticky_error != cudaSuccess)
        return sticky_error;
    if (kind == FALLIBLE && calls_until_fault > 0) {
        calls_until_fault--;
        if (calls_until_fault == 0)
            return fault_error;
    }
    return cudaSuccess;
}

void leave(const cudaError_t *status) {
    pthread_mutex_unlock(&lock);
}

/* For bookkeeping. A failure reported as a CUDA error would pass for the behaviour under test. */
void *new_zeroed(size_t size) {
    void *memory = calloc(1, size);
    if (memory == NULL)
        abort();
    return memory;
}

cudaError_t standin_counters(Counters *copy) {
    ENTER(CONTROL);
    *copy = counters;
    return cudaSuccess;
}

cudaError_t standin_set_capacity(size_t nbytes) {
    ENTER(CONTROL);
    capacity = nbytes;
    return cudaSuccess;
}

cudaError_t standin_set_sticky(cudaError_t error) {
    ENTER(CONTROL);
    sticky_error = error;
    return cudaSuccess;
}

cudaError_t standin_fail_after(size_t calls, cudaError_t error) {
    ENTER(CONTROL);
    calls_until_fault = calls;
    fault_error = error;
    return cudaSuccess;
}

cudaError_t standin_fault_pending(bool *pending) {
    ENTER(CONTROL);
    *pending = calls_until_fault > 0;
    return cudaSuccess;
}

/* CuPy calls this only to clear an error that it has already seen as a return value. */
cudaError_t cudaGetLastError(void) {
    return cudaSuccess;
}

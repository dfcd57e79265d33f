/* The way into every call, and the counters and faults that tests control. */
#include "standin.h"

#include <stdio.h>

Counters counters;
size_t capacity = FULL_CAPACITY;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread bool in_host_function;
__thread cudaError_t last_error;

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

cudaError_t fail(cudaError_t error) {
    last_error = error;
    return error;
}

void die(const char *reason) {
    fprintf(stderr, "CUDA stand-in: %s\n", reason);
    abort();
}

cudaError_t check_usable(void) {
    /* CUDA forbids this, and a call that waited would wait for its own caller. */
    if (in_host_function)
        return fail(cudaErrorNotPermitted);
    return sticky_error != cudaSuccess ? fail(sticky_error) : cudaSuccess;
}

cudaError_t enter(CallKind kind) {
    pthread_mutex_lock(&lock);
    if (kind == CONTROL)
        return cudaSuccess;
    if (forked)
        return fail(cudaErrorInitializationError);
    initialised = true;
    if (kind == QUERY)
        return cudaSuccess;
    TRY(check_usable());
    use_device(current_device());
    if (kind == FALLIBLE && calls_until_fault > 0) {
        calls_until_fault--;
        if (calls_until_fault == 0)
            return fail(fault_error);
    }
    return cudaSuccess;
}

CUresult enter_driver(void) {
    pthread_mutex_lock(&lock);
    return initialised && !forked ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

void leave(const void *status) {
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

CUresult cuInit(unsigned flags) {
    pthread_mutex_lock(&lock);
    initialised = true;
    pthread_mutex_unlock(&lock);
    return forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

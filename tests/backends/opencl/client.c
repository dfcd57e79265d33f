/* A C library that uses OpenCL, and knows nothing of Python or devmem. */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

void *clCreateBuffer(void *, uint64_t, size_t, void *, int *);
int clRetainMemObject(void *);
int clReleaseMemObject(void *);
int clEnqueueFillBuffer(void *, void *, const void *, size_t, size_t, size_t, unsigned, void *const *, void **);
int clEnqueueReadBuffer(void *, void *, unsigned, size_t, size_t, void *, unsigned, void *const *, void **);

void *make(void *context, size_t nbytes) { return clCreateBuffer(context, 1, nbytes, NULL, NULL); }
intptr_t keep(void *memory) { return clRetainMemObject(memory); }
intptr_t drop(void *memory) { return clReleaseMemObject(memory); }

/* It asks for no event. `gate` is one to wait for, or null. */
intptr_t fill(void *queue, void *memory, size_t byte, size_t nbytes, void *gate) {
    uint8_t pattern = byte;
    return clEnqueueFillBuffer(queue, memory, &pattern, 1, 0, nbytes, gate != NULL, gate ? &gate : NULL, NULL);
}

intptr_t first_byte(void *queue, void *memory) {
    uint8_t byte = 0;
    int status = clEnqueueReadBuffer(queue, memory, 1, 0, 1, &byte, 0, NULL, NULL);
    return status ? status : byte;
}

/* Makes and frees buffers under a lock of its own, which `locked` also takes. A negative count never ends. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void *churn(void *context, intptr_t count) {
    while (count < 0 || count--) {
        pthread_mutex_lock(&mutex);
        drop(make(context, 1000));
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

void *locked(void) {
    pthread_mutex_lock(&mutex);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

static void *make_one(void *context) { return make(context, 3000); }

void *make_in_a_thread(void *context) {
    pthread_t thread;
    void *made;
    pthread_create(&thread, NULL, make_one, context);
    pthread_join(thread, &made);
    return made;
}

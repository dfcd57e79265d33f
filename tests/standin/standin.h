/* A stand-in for the CUDA runtime over host memory, on which CuPy runs without a GPU.
 *
 * NVIDIA's headers are included so that the compiler checks every signature. Where CUDA allows
 * work to be early or late, a held stream makes it as late as allowed, so that a missing wait
 * shows as wrong bytes.
 *
 * One lock guards all state. Everything declared here, `enter` aside, expects it to be held. */
#ifndef STANDIN_H
#define STANDIN_H

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_COUNT 2
#define MAX_THREADS_PER_BLOCK 1024

/* control.c: the lock, the counters and the injected faults. */

/* `Counters` in __init__.py lists the same fields in the same order. */
typedef struct {
    size_t used[DEVICE_COUNT];
    size_t allocations;
    size_t frees;
    size_t bad_frees;
    size_t launches;
    size_t pinned_bytes;
    size_t streams;
    size_t events;
    size_t syncs;
} Counters;

/* Each kind of call can fail in all the ways that the kinds before it can. */
typedef enum {
    CONTROL,  /* made by a test: never fails */
    QUERY,    /* needs no working device: fails after a fork */
    PLAIN,    /* fails after a sticky error, and inside a host function */
    FALLIBLE, /* counts towards `fail_after` */
} CallKind;

extern Counters counters;
extern size_t capacity;
extern pthread_mutex_t lock;
extern __thread bool in_host_function;

cudaError_t enter(CallKind kind);
void leave(const cudaError_t *status);
void *new_zeroed(size_t size);

#define TRY(call)                     \
    do {                              \
        cudaError_t failure = (call); \
        if (failure != cudaSuccess)   \
            return failure;           \
    } while (0)

/* Holds the lock until the calling function returns, by whichever path. */
#define ENTER(kind)                                                    \
    __attribute__((cleanup(leave))) cudaError_t entered = enter(kind); \
    TRY(entered)

/* devices.c */

extern __thread int current_device;

cudaError_t check_device(int device);

/* memory.c */

typedef struct {
    char *address; /* what the caller sees */
    char *bytes;   /* where the contents are: elsewhere for device memory, whose address faults */
    size_t size;
    enum cudaMemoryType type;
    int device;
    bool registered; /* the caller's own pages, pinned by cudaHostRegister */
    size_t users;    /* queued copies and memsets that refer to it */
} Allocation;

/* The allocation that contains `address`, or NULL for pageable host memory. */
Allocation *find_allocation(const void *address);

/* queue.c: when work runs. */

typedef struct CUstream_st Stream;
typedef struct Work Work;

/* The point in a stream at which its first `count` pieces of work are done. */
typedef struct {
    Stream *stream; /* NULL for a point that is always reached */
    uint64_t count;
} Mark;

/* Never freed: marks outlive a destroyed stream, and a stale handle must be recognised. */
struct CUstream_st {
    int device;
    unsigned flags;
    int priority;
    bool held;
    bool destroyed;
    bool running; /* its first piece of work is a host function that has not returned */
    bool active;
    uint64_t submitted;
    uint64_t completed;
    Work *first;
    Work *last;
    Stream *next_active;
};

Stream *legacy_stream(int device);
bool reached(Mark mark);
bool is_idle(Stream *stream);

/* Each runs its work at once if nothing holds it back. `function` may be NULL. */
Mark submit(Stream *stream, cudaHostFn_t function, void *argument);
void submit_host_function(Stream *stream, cudaHostFn_t function, void *argument);
void submit_wait(Stream *stream, Mark mark);

/* Each runs the least work that it can, and leaves holds in place. Other threads may take the
 * lock meanwhile, if that work includes a host function. */
void finish(Mark mark);
void finish_stream(Stream *stream);
void finish_device(int device);

void begin_hold(Stream *stream);
void end_hold(Stream *stream);
void end_holds(int device);

/* streams.c */

cudaError_t find_stream(cudaStream_t handle, Stream **stream);

#endif

/* Preloaded in front of the OpenCL loader: fails the nth call, and counts memory objects and bytes. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { OUT_OF_RESOURCES = -5 };

long calls_until_fault;
int fault_code = OUT_OF_RESOURCES;
long memory_references;

/* Buffers count until their last release. A destructor callback would not do: given one, PoCL 7 frees later. */
enum { MAX_BUFFERS = 256 };
static struct { intptr_t handle, nbytes, references; } buffers[MAX_BUFFERS];
static long buffer_bytes;
long most_bytes;

static void count_reference(intptr_t handle, int change) {
    memory_references += change;
    for (int n = 0; n < MAX_BUFFERS; n++) {
        if (buffers[n].references && buffers[n].handle == handle && !(buffers[n].references += change))
            buffer_bytes -= buffers[n].nbytes;
    }
}

/* No call takes more than nine arguments, all of them integers or pointers, so one signature serves. */
#define PARAMETERS intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g, intptr_t h, intptr_t i
#define FORWARD(name) ((intptr_t(*)(PARAMETERS))real(#name))(a, b, c, d, e, f, g, h, i)

static void *real(const char *name) {
    return dlsym(dlopen(getenv("OPENCL_LOADER"), RTLD_NOW | RTLD_NOLOAD), name);
}

static int fails(void) {
    return calls_until_fault > 0 && --calls_until_fault == 0;
}

#define RETURNS_STATUS(name) \
    int name(PARAMETERS) { return fails() ? fault_code : (int)FORWARD(name); }

#define RETURNS_OBJECT(name, status, is_memory)          \
    intptr_t name(PARAMETERS) {                          \
        if (fails()) {                                   \
            *(int *)status = fault_code;                 \
            return 0;                                    \
        }                                                \
        intptr_t made = FORWARD(name);                   \
        memory_references += is_memory && made;          \
        return made;                                     \
    }

RETURNS_OBJECT(clCreateContext, f, 0)
RETURNS_OBJECT(clCreateCommandQueueWithProperties, d, 0)
RETURNS_OBJECT(clCreateSubBuffer, e, 1)
RETURNS_STATUS(clEnqueueWriteBuffer)
RETURNS_STATUS(clEnqueueReadBuffer)
RETURNS_STATUS(clEnqueueFillBuffer)
RETURNS_STATUS(clEnqueueCopyBuffer)
RETURNS_STATUS(clEnqueueMarkerWithWaitList)
RETURNS_STATUS(clEnqueueBarrierWithWaitList)
RETURNS_STATUS(clFlush)
RETURNS_STATUS(clGetEventInfo)

intptr_t clCreateBuffer(PARAMETERS) {
    if (fails()) {
        *(int *)e = fault_code;
        return 0;
    }
    intptr_t made = FORWARD(clCreateBuffer);
    if (!made) return 0;
    memory_references++;
    int n = 0;
    while (buffers[n].references) {
        if (++n == MAX_BUFFERS) abort();
    }
    buffers[n].handle = made, buffers[n].nbytes = c, buffers[n].references = 1;
    if ((buffer_bytes += c) > most_bytes) most_bytes = buffer_bytes;
    return made;
}

int clRetainMemObject(PARAMETERS) {
    count_reference(a, 1);
    return (int)FORWARD(clRetainMemObject);
}

int clReleaseMemObject(PARAMETERS) {
    count_reference(a, -1);
    return (int)FORWARD(clReleaseMemObject);
}

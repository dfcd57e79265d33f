/* Preloaded in front of the OpenCL loader: fails the nth call, and counts memory objects and bytes. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { OUT_OF_RESOURCES = -5 };

long calls_until_fault;
int fault_code = OUT_OF_RESOURCES;
long memory_references;
static _Atomic long buffer_bytes;
long most_bytes; /* That the driver's buffers have had at once. */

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

static void on_freed(intptr_t buffer, intptr_t nbytes) {
    buffer_bytes -= nbytes;
}

intptr_t clCreateBuffer(PARAMETERS) {
    if (fails()) {
        *(int *)e = fault_code;
        return 0;
    }
    intptr_t made = FORWARD(clCreateBuffer);
    if (!made) return 0;
    memory_references++;
    long now = buffer_bytes += c;
    if (now > most_bytes) most_bytes = now;
    ((int (*)(intptr_t, void *, intptr_t))real("clSetMemObjectDestructorCallback"))(made, on_freed, c);
    return made;
}

int clRetainMemObject(PARAMETERS) {
    memory_references++;
    return (int)FORWARD(clRetainMemObject);
}

int clReleaseMemObject(PARAMETERS) {
    memory_references--;
    return (int)FORWARD(clReleaseMemObject);
}

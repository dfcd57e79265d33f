// Reads the interpreter's own frames. This is the only file that uses CPython's internals.
//
// The public API makes a frame object for each frame that it shows, and so needs the GIL. The OpenCL observer
// must name a line from inside a C library, where waiting for the GIL could deadlock. A thread's own frames
// cannot change while it is in C, so they can be read without it. Nothing here changes a reference count.
#pragma once

#include <Python.h>

// The address of the bytecode instruction that a frame is at. It identifies one call in the source, for as
// long as the code object lives.
inline size_t instruction_of(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    size_t address = (size_t)code->co_code_adaptive + PyFrame_GetLasti(frame);
    Py_DECREF(code);
    return address;
}

#if PY_VERSION_HEX < 0x030F0000
#pragma push_macro("Py_BUILD_CORE")
#define Py_BUILD_CORE 1
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#pragma pop_macro("Py_BUILD_CORE")

// A position in a thread's stack, from the innermost frame outward.
class FrameCursor {
  public:
    FrameCursor() = default;
#if PY_VERSION_HEX < 0x030D0000
    explicit FrameCursor(PyThreadState *thread) : frame(complete(thread->cframe->current_frame)) {}
    PyCodeObject *code() const { return frame->f_code; }
    size_t instruction() const { return (size_t)frame->prev_instr; }
#else
    explicit FrameCursor(PyThreadState *thread) : frame(complete(thread->current_frame)) {}
    PyCodeObject *code() const { return _PyFrame_GetCode(frame); }
    size_t instruction() const { return (size_t)frame->instr_ptr; }
#endif
    bool at_end() const { return !frame; }
    void advance() { frame = complete(frame->previous); }

  private:
    // Skips the frames that the interpreter is still setting up, or keeps for its own use.
    static _PyInterpreterFrame *complete(_PyInterpreterFrame *frame) {
        while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
        return frame;
    }

    _PyInterpreterFrame *frame = nullptr;
};

// Says whether this frame was marked before. A frame takes neither attributes nor weak references, and
// holding it would keep its variables alive. But it has a byte that Python sets to 1, and tests only for
// being 0.
inline bool mark_as_seen(PyFrameObject *frame) {
    if (frame->f_trace_lines != 1) return frame->f_trace_lines;
    frame->f_trace_lines = 2;
    return false;
}
#else
// On a Python whose layout has not been checked, the stack looks empty. Callers that hold the GIL then use
// the public API, and a C library's allocations have no line.
struct FrameCursor {
    FrameCursor() = default;
    explicit FrameCursor(PyThreadState *) {}
    PyCodeObject *code() const { return nullptr; }
    size_t instruction() const { return 0; }
    bool at_end() const { return true; }
    void advance() {}
};

inline bool mark_as_seen(PyFrameObject *) { return false; }
#endif

inline bool is_resumable(void *code) {
    return ((PyCodeObject *)code)->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
}

inline int line_of(const FrameCursor &frame) {
    return PyCode_Addr2Line(frame.code(), int(frame.instruction() - (size_t)frame.code()->co_code_adaptive));
}

inline FrameCursor own_frames() { return FrameCursor(PyThreadState_Get()); }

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

#if PY_VERSION_HEX < 0x03100000
#pragma push_macro("Py_BUILD_CORE")
#define Py_BUILD_CORE 1
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#pragma pop_macro("Py_BUILD_CORE")

#if PY_VERSION_HEX < 0x030E0000
inline bool is_incomplete(_PyInterpreterFrame *frame) { return _PyFrame_IsIncomplete(frame); }
#endif

#if PY_VERSION_HEX < 0x030D0000
inline _PyInterpreterFrame *innermost(PyThreadState *thread) { return thread->cframe->current_frame; }
inline PyCodeObject *code_in(_PyInterpreterFrame *frame) { return frame->f_code; }
inline size_t instruction_in(_PyInterpreterFrame *frame) { return (size_t)frame->prev_instr; }
#elif PY_VERSION_HEX < 0x030E0000
inline _PyInterpreterFrame *innermost(PyThreadState *thread) { return thread->current_frame; }
inline PyCodeObject *code_in(_PyInterpreterFrame *frame) { return _PyFrame_GetCode(frame); }
inline size_t instruction_in(_PyInterpreterFrame *frame) { return (size_t)frame->instr_ptr; }
#else
// Python's own functions for these are in a header that is not valid C++17.
inline _PyInterpreterFrame *innermost(PyThreadState *thread) { return thread->current_frame; }

inline PyCodeObject *code_in(_PyInterpreterFrame *frame) {
    return (PyCodeObject *)(frame->f_executable.bits & ~uintptr_t(3));  // The lowest two bits are flags.
}

inline size_t instruction_in(_PyInterpreterFrame *frame) {
#ifdef Py_GIL_DISABLED  // Each thread runs a copy of the bytecode.
    PyCodeObject *code = code_in(frame);
    size_t offset = (char *)frame->instr_ptr - code->co_tlbc->entries[frame->tlbc_index];
    return (size_t)code->co_code_adaptive + offset;
#else
    return (size_t)frame->instr_ptr;
#endif
}

inline bool is_incomplete(_PyInterpreterFrame *frame) {
    if (frame->owner >= FRAME_OWNED_BY_INTERPRETER) return true;
    PyCodeObject *code = code_in(frame);
    size_t first = size_t((_Py_CODEUNIT *)code->co_code_adaptive + code->_co_firsttraceable);
    return frame->owner != FRAME_OWNED_BY_GENERATOR && instruction_in(frame) < first;
}
#endif

// A position in a thread's stack, from the innermost frame outward.
class FrameCursor {
  public:
    FrameCursor() = default;
    explicit FrameCursor(PyThreadState *thread) : frame(complete(innermost(thread))) {}
    PyCodeObject *code() const { return code_in(frame); }
    size_t instruction() const { return instruction_in(frame); }
    bool at_end() const { return !frame; }
    void advance() { frame = complete(frame->previous); }

  private:
    // Skips the frames that the interpreter is still setting up, or keeps for its own use.
    static _PyInterpreterFrame *complete(_PyInterpreterFrame *frame) {
        while (frame && is_incomplete(frame)) frame = frame->previous;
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

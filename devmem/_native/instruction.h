// The address of the bytecode instruction that a frame is at. It identifies one call in the source, for as
// long as the code object lives.
#pragma once

#include <Python.h>

static inline size_t instruction_of(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    size_t address = (size_t)code->co_code_adaptive + PyFrame_GetLasti(frame);
    Py_DECREF(code);
    return address;
}

#if PY_VERSION_HEX < 0x030E0000
// PyEval_GetFrame makes a new frame object for each run of the calling function, which is slow. So on these
// versions the address is read from the interpreter's internal frame. It serves only as a key to cached call
// sites. When it matches none, `SiteFinder` searches the frames through the public API.
#pragma push_macro("Py_BUILD_CORE")
#define Py_BUILD_CORE 1
#include <internal/pycore_frame.h>
#pragma pop_macro("Py_BUILD_CORE")

static inline size_t calling_instruction() {
#if PY_VERSION_HEX < 0x030D0000
    _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    return frame ? (size_t)frame->prev_instr : 0;
#else
    _PyInterpreterFrame *frame = PyThreadState_Get()->current_frame;
    return frame ? (size_t)frame->instr_ptr : 0;
#endif
}
#else
static inline size_t calling_instruction() {
    PyFrameObject *frame = PyEval_GetFrame();
    return frame ? instruction_of(frame) : 0;
}
#endif

// Writes down where a process crashed. It neither allocates nor locks, so a signal handler may call it.
//
// The file has 32-bit numbers: the signal, and then the line, file and function of each call. A text is its
// length and its characters. The calls of the thread that crashed come first. A driver's own thread has none,
// so those of Python's threads follow, from the main thread on.
#pragma once

#include <cstdint>

#include "frames.h"

namespace endings {

constexpr int MAX_FRAMES = 128, MAX_THREADS = 256;

template <class Write>
void write_text(PyObject *text, Write write) {
    write(int32_t(PyUnicode_GET_LENGTH(text)));
    for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); index++) {
        write(int32_t(PyUnicode_READ_CHAR(text, index)));
    }
}

template <class Write>
void write_calls(PyThreadState *thread, Write write) {
    FrameCursor frame(thread);
    for (int depth = 0; !frame.at_end() && depth < MAX_FRAMES; depth++, frame.advance()) {
        write(line_of(frame));
        write_text(frame.code()->co_filename, write);
        write_text(frame.code()->co_name, write);
    }
}

// `write` puts one number into the file.
template <class Write>
void write_crash(int signal_number, Write write) {
    write(signal_number);
    if (!Py_IsInitialized()) return;
    PyThreadState *own = PyGILState_GetThisThreadState();
    if (own) write_calls(own, write);
    PyThreadState *threads[MAX_THREADS];
    PyInterpreterState *python = PyInterpreterState_Main();
    PyThreadState *each = python ? PyInterpreterState_ThreadHead(python) : nullptr;
    int count = 0;
    for (; each && count < MAX_THREADS; each = PyThreadState_Next(each)) threads[count++] = each;
    while (count--) {
        if (threads[count] != own) write_calls(threads[count], write);
    }
}

}  // namespace endings

// Notes a crash on Windows, where it is an exception that nothing handles, or a call of `abort`. The crash
// then takes its usual course. Nothing stands for SIGTERM here: a process that is terminated runs no code.
#pragma once

#include "crash_file.h"

#include <atomic>
#include <csignal>
#include <string>

#include "win32.h"

namespace endings {

using Filter = LPTOP_LEVEL_EXCEPTION_FILTER;
using Handler = void (*)(int);

inline std::wstring &crash_path = *new std::wstring;
inline std::atomic<bool> is_terminating{false};
// The filter that was there at the start, and the latest one that has taken the place of ours.
inline std::atomic<Filter> first_filter{nullptr}, later_filter{nullptr};
inline Handler abort_handler = SIG_DFL;

// Each C runtime has signals of its own. Python's is the one that matters, and this module may use another.
template <class Function>
Function *in_pythons_runtime(const char *name) {
    return (Function *)(void *)GetProcAddress(GetModuleHandleW(L"ucrtbase.dll"), name);
}

inline auto *const set_handler = in_pythons_runtime<Handler(int, Handler)>("signal");
inline auto *const raise_signal = in_pythons_runtime<int(int)>("raise");

inline void note(int number) {
    HANDLE file =
        CreateFileW(crash_path.c_str(), GENERIC_WRITE, FILE_SHARE_READ, nullptr, CREATE_NEW, 0, nullptr);
    if (file == INVALID_HANDLE_VALUE) return;
    DWORD written;
    write_crash(number, [&](int32_t each) { WriteFile(file, &each, sizeof each, &written, nullptr); });
    CloseHandle(file);
}

inline LONG WINAPI on_exception(EXCEPTION_POINTERS *exception) {
    DWORD code = exception->ExceptionRecord->ExceptionCode;
    bool is_bad_access = code == EXCEPTION_ACCESS_VIOLATION || code == EXCEPTION_IN_PAGE_ERROR;
    if (is_bad_access || code == EXCEPTION_STACK_OVERFLOW) note(SIGSEGV);
    // The later filter may pass the exception back to ours, which must then go on to the first.
    Filter later = later_filter.exchange(nullptr), next = later ? later : first_filter.load();
    LONG answer = next ? next(exception) : EXCEPTION_CONTINUE_SEARCH;
    if (later) later_filter = later;
    if (answer == EXCEPTION_CONTINUE_EXECUTION) DeleteFileW(crash_path.c_str());  // It was no crash.
    return answer;
}

inline void on_abort(int number) {
    note(SIGABRT);
    set_handler(number, abort_handler);
    raise_signal(number);
}

// A process has one filter. A CPU driver's compiler, LLVM, sets one that passes nothing on.
inline void keep_noting_crashes() {
    Filter present = SetUnhandledExceptionFilter(on_exception);
    if (present != on_exception) later_filter = present;
}

inline void note_crashes(const char *path) {
    crash_path.resize(MultiByteToWideChar(CP_UTF8, 0, path, -1, nullptr, 0));
    MultiByteToWideChar(CP_UTF8, 0, path, -1, crash_path.data(), int(crash_path.size()));
    ULONG room = 64 << 10;  // After a stack overflow, the filter needs some stack to run on.
    SetThreadStackGuarantee(&room);
    first_filter = SetUnhandledExceptionFilter(on_exception);
    abort_handler = set_handler(SIGABRT, on_abort);
}

inline void delay_termination() {}
inline void end_delay() {}

}  // namespace endings

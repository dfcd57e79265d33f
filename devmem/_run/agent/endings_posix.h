// Signal handlers for a process that is about to die. They call only what is safe in a handler, and then let
// the signal have its usual effect. Python's `signal` module does not know of them, so the program finds the
// default in place, and may replace it.
//
// `faulthandler` would note a crash too. But it has one file, which pytest and many scripts set for
// themselves.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <string>

#include "crash_file.h"

namespace endings {

constexpr int PATIENCE = 10;  // Seconds.

// The handlers that ours stands in front of, oldest first. It can be there twice: see `stand_in_front`.
inline struct sigaction previous[NSIG][2];
inline std::atomic<int> previous_count[NSIG];
inline std::string &crash_path = *new std::string;
inline std::atomic<bool> is_terminating{false};

inline void restore(int number) {
    if (previous_count[number] > 0) {
        sigaction(number, &previous[number][--previous_count[number]], nullptr);
    } else {
        signal(number, SIG_DFL);
    }
}

inline void pass_on(int number) {
    restore(number);
    raise(number);
}

inline void on_crash(int number, siginfo_t *, void *) {
    int file = open(crash_path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (file >= 0) {
        write_crash(number, [&](int32_t each) { (void)!write(file, &each, sizeof each); });
        close(file);
    }
    pass_on(number);
}

inline void on_timeout(int) { signal(SIGTERM, SIG_DFL), raise(SIGTERM); }

// devmem's own thread sees the flag, reads the guard bytes, and calls `end_delay`. The program goes on for
// that moment, as if the signal had come that much later. It cannot be held here, as it may have the GIL or a
// lock.
inline void on_termination(int number, siginfo_t *sender, void *) {
    if (sender->si_pid == getpid()) return pass_on(number);  // The program knows when that one came.
    if (!is_terminating.exchange(true)) signal(SIGALRM, on_timeout), alarm(PATIENCE);
}

inline void end_delay() {
    struct sigaction present = {};
    sigaction(SIGTERM, nullptr, &present);
    if (present.sa_sigaction == on_termination) restore(SIGTERM);
    if (is_terminating) kill(getpid(), SIGTERM);
}

inline void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction ours = {}, present = {};
    sigaction(number, nullptr, &present);
    if (present.sa_handler == SIG_IGN || previous_count[number] == 2) return;
    ours.sa_sigaction = handler, ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
    sigaction(number, &ours, &previous[number][previous_count[number]++]);
}

// A CPU driver's compiler, LLVM, installs handlers that only tidy up. Its handler of SIGABRT does not pass
// the signal on. Any other library's handler may mean to go on running, so ours stays behind that.
inline void stand_in_front(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction present = {};
    sigaction(number, nullptr, &present);
    Dl_info library = {};
    bool is_known = dladdr((void *)present.sa_sigaction, &library) && library.dli_fname;
    bool is_llvms = is_known && (strstr(library.dli_fname, "LLVM") || strstr(library.dli_fname, "libpocl"));
    if (is_llvms || (present.sa_handler == SIG_DFL && number == SIGTERM)) handle(number, handler);
}

inline void keep_noting_crashes() { stand_in_front(SIGABRT, on_crash); }

inline void note_crashes(const char *path) {
    crash_path = path;
    stack_t stack = {};
    sigaltstack(nullptr, &stack);
    if (stack.ss_flags & SS_DISABLE) {  // After a stack overflow, a handler needs a stack of its own.
        stack.ss_size = 128 << 10, stack.ss_sp = new char[stack.ss_size], stack.ss_flags = 0;
        sigaltstack(&stack, nullptr);
    }
    // After a fork, another handler may stand in front of ours, and pass the signal on to it.
    static bool is_installed = false;
    if (!is_installed) handle(SIGSEGV, on_crash), handle(SIGBUS, on_crash), handle(SIGABRT, on_crash);
    is_installed = true;
}

inline void delay_termination() { stand_in_front(SIGTERM, on_termination); }

}  // namespace endings

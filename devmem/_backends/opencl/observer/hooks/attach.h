// Chooses how to attach the hooks on this system. Each way gives `bool attach()`, which says whether it works
// here, and `attach_to_new_libraries()`.
#pragma once

#include "table.h"
#include "host_arrays.h"

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
#include "attach_elf.h"
#elif defined(_WIN64)
#include "attach_pe.h"
#else
namespace observer {
inline bool attach() { return false; }
inline void attach_to_new_libraries() {}
}  // namespace observer
#endif

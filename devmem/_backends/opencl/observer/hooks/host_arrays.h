// Counts the bytes in NumPy's arrays. On a CPU device they would pass for device memory.
//
// NumPy reports the data of each array to `tracemalloc`, whether or not that is tracing. These hooks stand in
// front of those two calls. Tracing itself would slow every allocation of Python's.
#pragma once

#include <Python.h>

#include <atomic>
#include <string_view>
#include <unordered_map>

#include "../lock.h"

namespace observer {

struct HostArrays {
    std::atomic<bool> is_counting{false};
    std::atomic<size_t> nbytes{0};
    std::unordered_map<uintptr_t, size_t> sizes;  // By address. It is changed under the lock.
};

inline HostArrays &host_arrays = *new HostArrays;

// Before Python 3.13 its header declares these without C linkage.
namespace tracemalloc {
extern "C" PyAPI_FUNC(int) PyTraceMalloc_Track(unsigned domain, uintptr_t address, size_t nbytes);
extern "C" PyAPI_FUNC(int) PyTraceMalloc_Untrack(unsigned domain, uintptr_t address);
}  // namespace tracemalloc

inline int on_array_made(unsigned domain, uintptr_t address, size_t nbytes) noexcept {
    if (host_arrays.is_counting && address) {
        Locked locked;
        size_t &size = host_arrays.sizes[address];  // A reallocation may keep its address.
        host_arrays.nbytes += nbytes - size;
        size = nbytes;
    }
    return tracemalloc::PyTraceMalloc_Track(domain, address, nbytes);
}

inline int on_array_freed(unsigned domain, uintptr_t address) noexcept {
    if (host_arrays.is_counting) {
        Locked locked;
        if (auto entry = host_arrays.sizes.extract(address)) host_arrays.nbytes -= entry.mapped();
    }
    return tracemalloc::PyTraceMalloc_Untrack(domain, address);
}

inline void *find_numpy_hook(std::string_view name) {
    if (name == "PyTraceMalloc_Track") return (void *)on_array_made;
    return name == "PyTraceMalloc_Untrack" ? (void *)on_array_freed : nullptr;
}

}  // namespace observer

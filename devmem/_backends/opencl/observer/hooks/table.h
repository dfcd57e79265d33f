// Gives each library an entry point for each hook, which knows the real functions behind that library's
// calls.
#pragma once

#include <string_view>
#include <type_traits>

#include "contexts.h"
#include "copies.h"
#include "kernels.h"
#include "queries.h"

namespace observer {

// An entry point gets only OpenCL's own arguments, so each set of real functions needs its own entry points.
// The first libraries get their own even with the same functions, so that reports can name them.
constexpr size_t MAX_APIS = 16, MAX_NAMED_APIS = 12;
inline Api *const apis = new Api[MAX_APIS];
inline size_t api_count = 0;

template <size_t slot, auto real, auto hook>
struct EntryPoint;

template <size_t slot, auto real, class Result, class... Arguments, Result (*hook)(const Api &, Arguments...)>
struct EntryPoint<slot, real, hook> {
    static Result call(Arguments... arguments) noexcept {
        const Api &api = apis[slot];
        if (records.is_passive) return (api.*real)(arguments...);
        if constexpr (std::is_same_v<Result, cl_mem>) {
            cl_mem made = hook(api, arguments...);
            return forget_freed(made), made;
        } else {
            return hook(api, arguments...);
        }
    }
};

struct Hook {
    std::string_view name;
    std::array<void *, MAX_APIS> entry_points;
};

template <auto real, auto hook, size_t... slots>
std::array<void *, MAX_APIS> entry_points(std::index_sequence<slots...>) {
    return {(void *)EntryPoint<slots, real, hook>::call...};
}

inline const Hook *find_hook(std::string_view name) {
#define HOOK(result, name, ...) \
    {#name, entry_points<&Api::name, on_##name>(std::make_index_sequence<MAX_APIS>())},
    static const Hook hooks[] = {HOOKED_FUNCTIONS(HOOK)};
#undef HOOK
    if (name.substr(0, 2) != "cl") return nullptr;
    for (const Hook &each : hooks) {
        if (each.name == name) return &each;
    }
    return nullptr;
}

constexpr int NO_OPENCL = -1, NO_ROOM = -2;

// The slot for a library whose real functions `resolve(name)` finds.
template <class Resolve>
int slot_for(bool is_pyopencl, const std::string &library, Resolve resolve) {
    Api api;
    api.is_pyopencl = is_pyopencl;
    if (!is_pyopencl && api_count < MAX_NAMED_APIS) api.library = library;
#define RESOLVE(result, name, ...) api.name = (decltype(api.name))resolve(#name);
    HOOKED_FUNCTIONS(RESOLVE)
    HELPER_FUNCTIONS(RESOLVE)
#undef RESOLVE
#define IS_PRESENT(result, name, ...) &&api.name
    if (!(true HELPER_FUNCTIONS(IS_PRESENT))) return NO_OPENCL;
#undef IS_PRESENT
    for (size_t slot = 0; slot < api_count; slot++) {
        const Api &known = apis[slot];
#define IS_SAME(result, name, ...) &&api.name == known.name
        bool is_same_caller = is_pyopencl == known.is_pyopencl && api.library == known.library;
        if (is_same_caller HOOKED_FUNCTIONS(IS_SAME)) return int(slot);
#undef IS_SAME
    }
    if (api_count == MAX_APIS) return NO_ROOM;
    apis[api_count] = api;
    return int(api_count++);
}

// What attaching to the loaded libraries has found so far. It is changed only with the GIL held.
struct Attachment {
    const Api *pyopencl = nullptr;
    size_t library_count = 0;
    std::vector<std::string> failures;  // The files of libraries that use OpenCL, and could not be hooked.
    void (*on_new_library)() = nullptr;
};

inline Attachment &attachment = *new Attachment;

// What ctypes or cffi gets in place of the function that it looks up. It is null for one that has no hook.
template <class Resolve>
void *entry_point_for(const char *name, Resolve resolve) {
    const Hook *hook = find_hook(name);
    if (!hook) return nullptr;
    size_t before = api_count;
    int slot = slot_for(false, "", resolve);
    if (api_count != before) attachment.library_count++, attachment.on_new_library();
    return slot >= 0 ? hook->entry_points[slot] : nullptr;
}

}  // namespace observer

// Attaches the hooks on Linux.
//
// A library calls an imported function through a pointer in its global offset table, which the dynamic linker
// fills in. Attaching replaces those pointers. The two other routes fail: a driver's dispatch table is not
// used by every loader, and an OpenCL layer must be named before the loader starts.
//
// Python calls `dlsym` right after it loads an extension, and ctypes and cffi call it before a library's
// first use. So a hook on their `dlsym` attaches to each new library before it runs. It also gives them our
// entry points when they look up OpenCL's own functions.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <set>

#include "table.h"
#include "host_arrays.h"

namespace observer {
namespace elf {

#ifdef __x86_64__
constexpr unsigned JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOB_DAT = R_X86_64_GLOB_DAT;
#else
constexpr unsigned JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOB_DAT = R_AARCH64_GLOB_DAT;
#endif

struct Range {
    uintptr_t start = UINTPTR_MAX, end = 0;
    bool has(const void *address) const { return start <= uintptr_t(address) && uintptr_t(address) < end; }
};

struct Import {
    std::string name;
    void **pointer;
};

struct Library {
    std::string path;  // Empty for the main program.
    Range extent, read_only;
    std::vector<Import> imports;  // Only those that get a hook.

    bool is_named(std::string_view start) const {
        return std::string_view(path).substr(path.rfind('/') + 1, start.size()) == start;
    }
};

inline void find_imports(Library &library, uintptr_t base, const ElfW(Dyn) * dynamic) {
    uintptr_t tags[DT_NUM] = {};
    for (; dynamic->d_tag != DT_NULL; dynamic++) {
        if (dynamic->d_tag >= 0 && dynamic->d_tag < DT_NUM) tags[dynamic->d_tag] = dynamic->d_un.d_ptr;
    }
    // glibc makes these addresses absolute as it loads a library, and musl leaves them relative.
    auto address = [&](int tag) { return tags[tag] < base ? tags[tag] + base : tags[tag]; };
    // The meaning of `dlsym` can depend on its caller, so it is hooked only where that is known not to
    // matter.
    bool loads_libraries = library.extent.has((void *)PyImport_ImportModule) ||
                           library.is_named("_ctypes.") || library.is_named("_cffi_");
    bool is_numpy = library.is_named("_multiarray_umath.");
    for (auto [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
        auto *relocations = (const ElfW(Rela) *)address(table);
        for (size_t index = 0; index < tags[size] / sizeof *relocations; index++) {
            const ElfW(Rela) &each = relocations[index];
            if (ELF64_R_TYPE(each.r_info) != JUMP_SLOT && ELF64_R_TYPE(each.r_info) != GLOB_DAT) continue;
            const ElfW(Sym) &symbol = ((const ElfW(Sym) *)address(DT_SYMTAB))[ELF64_R_SYM(each.r_info)];
            if (symbol.st_shndx != SHN_UNDEF) continue;  // A loader or a driver, calling its own function.
            const char *name = (const char *)address(DT_STRTAB) + symbol.st_name;
            bool is_wanted = (name[0] == 'c' && find_hook(name)) || (is_numpy && find_numpy_hook(name));
            if (is_wanted || (loads_libraries && !std::strcmp(name, "dlsym"))) {
                library.imports.push_back({name, (void **)(base + each.r_offset)});
            }
        }
    }
}

struct Scan {
    unsigned long long loads = 0;  // The linker's count of the libraries that it has ever loaded.
    std::set<std::pair<uintptr_t, std::string>> seen, present;
    std::vector<Library> found;
};

inline Scan &scan = *new Scan;

inline int visit(dl_phdr_info *info, size_t, void *) {
    if (scan.present.empty() && std::exchange(scan.loads, info->dlpi_adds) == info->dlpi_adds) return 1;
    if (scan.seen.count(*scan.present.emplace(info->dlpi_addr, info->dlpi_name).first)) return 0;
    Library library{info->dlpi_name};
    const ElfW(Dyn) *dynamic = nullptr;
    uintptr_t page_mask = ~uintptr_t(sysconf(_SC_PAGESIZE) - 1);
    for (int index = 0; index < info->dlpi_phnum; index++) {
        const ElfW(Phdr) &header = info->dlpi_phdr[index];
        uintptr_t start = info->dlpi_addr + header.p_vaddr, end = start + header.p_memsz;
        if (header.p_type == PT_DYNAMIC) dynamic = (const ElfW(Dyn) *)start;
        if (header.p_type == PT_GNU_RELRO) library.read_only = {start & page_mask, end & page_mask};
        if (header.p_type == PT_LOAD) {
            library.extent = {std::min(library.extent.start, start), std::max(library.extent.end, end)};
        }
    }
    if (dynamic) find_imports(library, info->dlpi_addr, dynamic);
    if (!library.imports.empty()) scan.found.push_back(std::move(library));
    return 0;
}

inline bool rebind(const Library &library, void **pointer, void *target) {
    size_t page_size = sysconf(_SC_PAGESIZE);
    void *page = (void *)(uintptr_t(pointer) & ~(page_size - 1));
    bool is_read_only = library.read_only.has(pointer);
    if (is_read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n(pointer, target, __ATOMIC_RELEASE);
    if (is_read_only) mprotect(page, page_size, PROT_READ);
    return true;
}

// The function that the library's own call would reach.
inline void *resolve(const Library &library, void *handle, const char *name) {
    for (const Import &each : library.imports) {
        // Until a lazily bound function is first called, its pointer leads into the library itself.
        if (each.name == name && *each.pointer && !library.extent.has(*each.pointer)) return *each.pointer;
    }
    void *global = dlsym(RTLD_DEFAULT, name);
    return global ? global : dlsym(handle, name);
}

inline void *on_dlsym(void *handle, const char *name);
inline bool sees_new_libraries = false;

inline void attach_to(const Library &library) {
    // Another thread may still be loading it, and opening it waits for that. It stays open, so that the
    // functions that we have found in it stay valid.
    void *handle = dlopen(library.path.empty() ? nullptr : library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return;
    bool is_pyopencl = library.is_named("_cl.") && library.path.find("pyopencl") != std::string::npos;
    bool uses_opencl = false, is_complete = true;
    auto real = [&](const char *name) { return resolve(library, handle, name); };
    int slot = slot_for(is_pyopencl, library.path, real);
    for (const Import &each : library.imports) {
        const Hook *hook = find_hook(each.name);
        uses_opencl |= bool(hook);
        if (void *for_numpy = find_numpy_hook(each.name)) {
            rebind(library, each.pointer, for_numpy);
        } else if (!hook) {
            bool is_rebound = rebind(library, each.pointer, (void *)on_dlsym);
            sees_new_libraries |= is_rebound && library.extent.has((void *)PyImport_ImportModule);
        } else if (resolve(library, handle, each.name.c_str())) {
            is_complete &= slot >= 0 && rebind(library, each.pointer, hook->entry_points[slot]);
        }
    }
    if (!is_complete) attachment.failures.push_back(library.path);
    if (is_pyopencl && is_complete && slot >= 0) attachment.pyopencl = &apis[slot];
    attachment.library_count += uses_opencl;
}

}  // namespace elf

// The caller holds the GIL, which keeps two threads from scanning at once.
inline void attach_to_new_libraries() {
    if (dl_iterate_phdr(elf::visit, nullptr)) return;  // Nothing has been loaded since the last scan.
    elf::scan.seen = std::exchange(elf::scan.present, {});
    size_t before = attachment.library_count;
    for (const elf::Library &each : std::exchange(elf::scan.found, {})) elf::attach_to(each);
    if (attachment.library_count != before) attachment.on_new_library();
}

inline void *elf::on_dlsym(void *handle, const char *name) {
    if (records.is_passive || Py_IsFinalizing() || !PyGILState_Check()) return dlsym(handle, name);
    attach_to_new_libraries();
    void *ours = entry_point_for(name, [&](const char *each) { return dlsym(handle, each); });
    void *real = dlsym(handle, name);  // Last, so that `dlerror` speaks of this call.
    return real && ours ? ours : real;
}

inline bool attach() {
    // A child must not inherit the lock from a thread that it does not have.
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    attach_to_new_libraries();
    return elf::sees_new_libraries;
}

}  // namespace observer

// Attaches the hooks on Windows.
//
// A DLL calls an imported function through a pointer in its import address table, which Windows fills in.
// Attaching replaces those pointers.
//
// Python calls `GetProcAddress` right after it loads an extension, and ctypes and cffi call it before a
// library's first use. So a hook on their `GetProcAddress` attaches to each new library before it runs. It
// also gives them our entry points when they look up OpenCL's own functions.
#pragma once

#include <cctype>
#include <set>

#include "table.h"
#include "host_arrays.h"
#include "win32.h"

#include <psapi.h>

namespace observer {
namespace pe {

struct Import {
    const char *name;
    void **pointer;
};

// Windows ignores the case of a file's name. `start` is in lower case.
inline bool is_named(std::string_view path, std::string_view start) {
    std::string_view name = path.substr(path.find_last_of("\\/") + 1, start.size());
    auto is_same = [](unsigned char one, char other) { return std::tolower(one) == other; };
    return std::equal(name.begin(), name.end(), start.begin(), start.end(), is_same);
}

inline HMODULE python() { return (HMODULE)PyLong_AsVoidPtr(PySys_GetObject("dllhandle")); }

struct Library {
    HMODULE module;
    std::wstring file;
    std::string path;          // The same, in UTF-8.
    HMODULE loader = nullptr;  // The DLL that it takes OpenCL from.
    std::vector<Import> imports;  // Only those that get a hook.

    Library(HMODULE module, const std::wstring &file) : module(module), file(file) {
        path.resize(3 * file.size());
        int room = int(path.size());
        path.resize(WideCharToMultiByte(CP_UTF8, 0, file.data(), int(file.size()), path.data(), room, 0, 0));
    }

    template <class T>
    T *at(size_t offset) const {
        return (T *)((char *)module + offset);
    }
};

inline void find_imports(Library &library) {
    auto *headers = library.at<IMAGE_NT_HEADERS>(library.at<IMAGE_DOS_HEADER>(0)->e_lfanew);
    if (headers->OptionalHeader.Magic != IMAGE_NT_OPTIONAL_HDR_MAGIC) return;  // A .NET assembly, say.
    DWORD table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
    bool loads_libraries =
        library.module == python() || is_named(library.path, "_ctypes.") || is_named(library.path, "_cffi_");
    bool is_numpy = is_named(library.path, "_multiarray_umath.");
    for (auto *dll = library.at<IMAGE_IMPORT_DESCRIPTOR>(table); table && dll->Name; dll++) {
        // A driver's parts may call each other by OpenCL's names too, so only the loader's functions count.
        bool is_loader = is_named(library.at<char>(dll->Name), "opencl");
        if (!dll->OriginalFirstThunk || !(is_loader || is_numpy || loads_libraries)) continue;
        if (is_loader) library.loader = GetModuleHandleA(library.at<char>(dll->Name));
        auto *pointer = library.at<void *>(dll->FirstThunk);
        auto *entry = library.at<IMAGE_THUNK_DATA>(dll->OriginalFirstThunk);
        for (; entry->u1.AddressOfData; entry++, pointer++) {
            if (IMAGE_SNAP_BY_ORDINAL(entry->u1.Ordinal)) continue;
            auto *name = (const char *)library.at<IMAGE_IMPORT_BY_NAME>(entry->u1.AddressOfData)->Name;
            bool is_wanted = (is_loader && find_hook(name)) || (is_numpy && find_numpy_hook(name));
            if (is_wanted || (loads_libraries && !std::strcmp(name, "GetProcAddress"))) {
                library.imports.push_back({name, pointer});
            }
        }
    }
}

inline bool rebind(void **pointer, void *target) {
    // Some linkers put the table on a page with code, which other threads may be running.
    MEMORY_BASIC_INFORMATION page;
    if (!VirtualQuery(pointer, &page, sizeof page)) return false;
    bool has_code = page.Protect & (PAGE_EXECUTE_READ | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY);
    DWORD writable = has_code ? PAGE_EXECUTE_READWRITE : PAGE_READWRITE, usual;
    if (!VirtualProtect(pointer, sizeof *pointer, writable, &usual)) return false;
    InterlockedExchangePointer(pointer, target);
    VirtualProtect(pointer, sizeof *pointer, usual, &usual);
    return true;
}

// The function that the library's own call would reach.
inline void *resolve(const Library &library, const char *name) {
    for (const Import &each : library.imports) {
        if (!std::strcmp(each.name, name)) return *each.pointer;
    }
    return library.loader ? (void *)GetProcAddress(library.loader, name) : nullptr;
}

inline FARPROC WINAPI on_get_proc_address(HMODULE module, const char *name);
inline bool sees_new_libraries = false;

inline void attach_to(const Library &library) {
    // Another thread may still be loading it, and loading it here waits for that. It stays loaded, so that
    // the functions that we have found in it stay valid.
    if (!LoadLibraryW(library.file.c_str())) return;
    bool is_pyopencl = is_named(library.path, "_cl.") && library.path.find("pyopencl") != std::string::npos;
    bool uses_opencl = false, is_complete = true;
    int slot = slot_for(is_pyopencl, library.path, [&](const char *name) { return resolve(library, name); });
    for (const Import &each : library.imports) {
        if (const Hook *hook = find_hook(each.name)) {
            uses_opencl = true;
            is_complete &= slot >= 0 && rebind(each.pointer, hook->entry_points[slot]);
        } else if (void *for_numpy = find_numpy_hook(each.name)) {
            rebind(each.pointer, for_numpy);
        } else {
            bool is_rebound = rebind(each.pointer, (void *)on_get_proc_address);
            sees_new_libraries |= is_rebound && library.module == python();
        }
    }
    if (!is_complete) attachment.failures.push_back(library.path);
    if (is_pyopencl && is_complete && slot >= 0) attachment.pyopencl = &apis[slot];
    attachment.library_count += uses_opencl;
}

inline std::vector<HMODULE> loaded_modules() {
    std::vector<HMODULE> modules;
    for (DWORD room = 0, needed = 512 * sizeof(HMODULE); needed > room;) {
        modules.resize((room = needed) / sizeof(HMODULE));
        // It can fail while another thread loads a library. The next scan makes up for that.
        if (!EnumProcessModules(GetCurrentProcess(), modules.data(), room, &needed)) return {};
        modules.resize(needed / sizeof(HMODULE));
    }
    return modules;
}

inline std::wstring file_of(HMODULE module) {
    static wchar_t file[32768];  // The longest path that Windows has.
    return std::wstring(file, GetModuleFileNameW(module, file, DWORD(std::size(file))));
}

// With the file, as a library that is unloaded can leave its address to another.
inline auto &seen = *new std::set<std::pair<HMODULE, std::wstring>>;

}  // namespace pe

// The caller holds the GIL, which keeps two threads from scanning at once.
inline void attach_to_new_libraries() {
    size_t before = attachment.library_count;
    for (HMODULE module : pe::loaded_modules()) {
        HMODULE held;  // So that no other thread unloads it while it is read.
        if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (LPCWSTR)module, &held)) continue;
        if (auto [entry, is_new] = pe::seen.emplace(held, pe::file_of(held)); is_new) {
            pe::Library library(held, entry->second);
            pe::find_imports(library);
            if (!library.imports.empty()) pe::attach_to(library);
        }
        FreeLibrary(held);
    }
    if (attachment.library_count != before) attachment.on_new_library();
}

inline FARPROC WINAPI pe::on_get_proc_address(HMODULE module, const char *name) {
    if (records.is_passive || Py_IsFinalizing() || !PyGILState_GetThisThreadState()) {
        return GetProcAddress(module, name);
    }
    PyGILState_STATE state = PyGILState_Ensure();  // ctypes lets go of the GIL for this call.
    attach_to_new_libraries();
    auto resolve = [&](const char *each) { return (void *)GetProcAddress(module, each); };
    void *ours = IS_INTRESOURCE(name) ? nullptr : entry_point_for(name, resolve);  // It can be a number.
    PyGILState_Release(state);
    FARPROC real = GetProcAddress(module, name);  // Last, so that `GetLastError` speaks of this call.
    return real && ours ? (FARPROC)ours : real;
}

inline bool attach() {
    attach_to_new_libraries();
    return pe::sees_new_libraries;
}

}  // namespace observer

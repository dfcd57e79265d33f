"""Watches the process's calls of the OpenCL C API, from PyOpenCL and from any other library.

It knows who holds each of devmem's buffers, which kernels have it as an argument, and which commands may
still use it. `docs/architecture.md` has its rules. The C++ is in headers, in the order in which they build on
each other:

- `api.h`, `lock.h`, `work.h`, `records.h`: what it knows.
- `notices.h`: how Python hears of it.
- `ordering.h`: the waits that a command gets.
- `holders.h`, `tracking.h`, `lookalike.h`, `copies.h`, `kernels.h`, `contexts.h`: the hooks.
- `host_arrays.h`: a count of NumPy's memory, for a CPU device.
- `hooks.h`, `attach.h`, `attach_elf.h`: how a library's calls come to reach them.
- `pool.h`: what devmem's pool asks.
"""

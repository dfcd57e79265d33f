"""Watches the process's calls of the OpenCL C API, from PyOpenCL and from any other library.

It knows who holds each of devmem's buffers, which kernels have it as an argument, and which commands may
still use it. `docs/architecture.md` has its rules. The C++ is in headers, in the order in which they build on
each other:

- `api.h`, `lock.h`, `work.h`, `records.h`: what it knows.
- `notices.h`: how Python hears of it.
- `ordering.h`: the waits that a command gets.
- `hooks/`: what stands in for each `cl*` function, by subject. `table.h` lists them, and `attach.h` makes a
  library's calls reach them.
- `pool.h`: what devmem's pool asks.
"""

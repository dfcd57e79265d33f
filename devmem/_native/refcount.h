// Python 3.12 and 3.13 raise a reference count with a 32-bit write, and lower it with a 64-bit read. A CPU
// cannot forward the one to the other, so each such pair stalls, and an allocation has dozens of them.
// This does the same as Py_INCREF with a full-width write.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000
#if !defined(Py_GIL_DISABLED) && !defined(Py_DEBUG)
static inline void wide_incref(PyObject *object) { Py_SET_REFCNT(object, Py_REFCNT(object) + 1); }
#undef Py_INCREF
#define Py_INCREF(object) wide_incref((PyObject *)(object))
#endif
#endif

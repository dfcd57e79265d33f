// Python 3.12 and 3.13 raise a reference count with a 32-bit write, and lower it with a 64-bit read. A CPU
// cannot forward the one to the other, so each such pair stalls, and an allocation has dozens of them.
// On those versions, this file redefines Py_INCREF and Py_NewRef to write all 64 bits.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED) && \
    !defined(Py_DEBUG)
static inline PyObject *wide_new_ref(PyObject *object) {
    Py_SET_REFCNT(object, Py_REFCNT(object) + 1);
    return object;
}
#undef Py_INCREF
#undef Py_NewRef
#define Py_INCREF(object) ((void)Py_NewRef(object))
#define Py_NewRef(object) wide_new_ref((PyObject *)(object))

// Gives a dead object, whose memory was kept, its first reference again.
static inline PyObject *revive(PyObject *dead) {
    if (PyType_HasFeature(Py_TYPE(dead), Py_TPFLAGS_HEAPTYPE)) Py_INCREF(Py_TYPE(dead));
    return Py_NewRef(dead);
}
#else
static inline PyObject *revive(PyObject *dead) { return PyObject_Init(dead, Py_TYPE(dead)); }
#endif

// Cheap instances for a Python class that adds only methods to a compiled one.
//
// Python's own destructor for such a class looks for slots, a __dict__ and a __del__, and each instance goes
// through its memory allocator. Together that is an eighth of the cost of `with alloc(n)`. Here, as with
// Python's own lists, the memory of the last few instances is reused. The cycle collector still sees them.
#pragma once

#include <Python.h>

#include <cstring>

static PyTypeObject *light_class;
static PyObject *spare_instances[16];
static size_t spare_instance_count = 0;

static PyObject *light_instance_alloc(PyTypeObject *type, Py_ssize_t) {
    if (!spare_instance_count) return PyType_GenericAlloc(type, 0);
    PyObject *instance = spare_instances[--spare_instance_count];
    std::memset((void *)instance, 0, type->tp_basicsize);
    PyObject_GC_Track(PyObject_Init(instance, type));
    return instance;
}

static void light_instance_free(void *instance) {
    // CYTHON_USE_FREELISTS is off under AddressSanitizer, which must see every free.
    if (CYTHON_USE_FREELISTS && spare_instance_count < sizeof spare_instances / sizeof *spare_instances) {
        spare_instances[spare_instance_count++] = (PyObject *)instance;
    } else {
        PyObject_GC_Del(instance);
    }
}

// Python also calls this for an instance of a subclass, which has the usual tp_alloc and tp_free.
static void light_instance_dealloc(PyObject *instance) {
    PyTypeObject *type = Py_TYPE(instance);
    PyObject_GC_UnTrack(instance);
    light_class->tp_base->tp_dealloc(instance);
    Py_DECREF(type);
}

// It serves one class, which has no instance yet.
static int use_light_instances(PyTypeObject *type) {
    bool adds_state = type->tp_basicsize != type->tp_base->tp_basicsize || type->tp_dictoffset;
    if (light_class || adds_state || type->tp_finalize || !PyType_IS_GC(type)) {
        PyErr_Format(PyExc_TypeError, "%s cannot have light instances.", type->tp_name);
        return -1;
    }
    light_class = (PyTypeObject *)Py_NewRef(type);
    type->tp_alloc = light_instance_alloc;
    type->tp_free = light_instance_free;
    type->tp_dealloc = light_instance_dealloc;
    return 0;
}

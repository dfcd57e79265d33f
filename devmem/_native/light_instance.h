// Cheap instances for a Python class that adds only methods to a compiled one.
//
// Python's own destructor for such a class looks for slots, a __dict__ and a __del__, and each instance goes
// through its memory allocator. Here the last few dead instances are kept as *spares*, with their fields, and
// become the next ones. The cycle collector sees an instance only while it lives.
#pragma once

#include <Python.h>

#include <iterator>

#include "refcount.h"

static PyTypeObject *light_class;
static int (*retire_instance)(PyObject *);
static PyObject *spare_instances[16];
static size_t spare_instance_count = 0;

static inline bool is_light(PyObject *instance) { return Py_TYPE(instance) == light_class; }

// A spare if the class has one, or else a new instance.
static inline PyObject *light_instance(PyObject *kind, PyObject *no_arguments) {
    PyTypeObject *type = (PyTypeObject *)kind;
    if (type != light_class || !spare_instance_count) return type->tp_new(type, no_arguments, nullptr);
    PyObject *instance = revive(spare_instances[--spare_instance_count]);
    PyObject_GC_Track(instance);
    return instance;
}

// Ends the life of an instance that might become a spare, and says whether to keep it.
static inline bool retire_as_spare(PyObject *dead) {
    // CYTHON_USE_FREELISTS is off under AddressSanitizer, which must see every free.
    if (!CYTHON_USE_FREELISTS || !is_light(dead)) return false;
    PyObject *weak_references = *(PyObject **)((char *)dead + light_class->tp_weaklistoffset);
    if (weak_references) return false;
    Py_SET_REFCNT(dead, 1);  // So that a passing reference does not destroy it a second time.
    bool is_reusable = retire_instance(dead);
    Py_SET_REFCNT(dead, 0);
    return is_reusable && spare_instance_count < std::size(spare_instances);
}

// Python also calls this for an instance of a subclass.
static void light_instance_dealloc(PyObject *instance) {
    PyTypeObject *type = Py_TYPE(instance);
    PyObject_GC_UnTrack(instance);
    if (retire_as_spare(instance)) {
        spare_instances[spare_instance_count++] = instance;
    } else {
        light_class->tp_base->tp_dealloc(instance);
    }
    Py_DECREF(type);
}

static void drop_spare_instances() {
    while (spare_instance_count) light_class->tp_base->tp_dealloc(spare_instances[--spare_instance_count]);
}

// It serves one class, which has no instance yet, and whose compiled base has a `__weakref__` field.
// `retire` ends an instance's life, and says whether its fields can serve again. The base's destructor then
// runs on each instance that is not kept, so it must be safe after `retire`.
static int use_light_instances(PyTypeObject *type, int (*retire)(PyObject *)) {
    bool adds_state = type->tp_basicsize != type->tp_base->tp_basicsize || type->tp_dictoffset;
    if (light_class || adds_state || type->tp_finalize || !PyType_IS_GC(type)) {
        PyErr_Format(PyExc_TypeError, "%s cannot have light instances.", type->tp_name);
        return -1;
    }
    light_class = (PyTypeObject *)Py_NewRef(type);
    retire_instance = retire;
    type->tp_dealloc = light_instance_dealloc;
    return 0;
}

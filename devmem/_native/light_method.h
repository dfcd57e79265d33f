// A method descriptor that is cheap to bind.
//
// A `with` statement binds `__enter__` and `__exit__` afresh each time. Ordinary bound methods are tracked
// by the cycle collector, and making the two is a fifth of the cost of a cached allocation.
// These are not tracked, and their memory is reused. That is safe because a buffer refers to nothing that
// could refer back to its bound method.
#pragma once

#include <Python.h>

#include <cstddef>

struct LightMethod {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *(*function)(PyObject *self);  // It checks the type of `self`, and gets no other argument.
    Py_ssize_t argument_count;
    const char *name;
    PyObject *self;  // Null while it is unbound.
};

static PyTypeObject light_method_type = {PyVarObject_HEAD_INIT(nullptr, 0)};
static LightMethod *spare_methods[16];
static size_t spare_method_count = 0;

static PyObject *light_method_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    LightMethod *method = (LightMethod *)object;
    if (names || PyVectorcall_NARGS(flags) != method->argument_count + !method->self) {
        Py_ssize_t count = method->argument_count + 1;
        return PyErr_Format(PyExc_TypeError, "%s() takes %zd positional arguments.", method->name, count);
    }
    return method->function(method->self ? method->self : args[0]);
}

static inline PyObject *light_method_make(
    const char *name, PyObject *(*function)(PyObject *), Py_ssize_t argument_count, PyObject *self) {
    LightMethod *method;
    if (spare_method_count) {
        method = spare_methods[--spare_method_count];
        PyObject_Init((PyObject *)method, &light_method_type);
    } else if (!(method = PyObject_New(LightMethod, &light_method_type))) {
        return nullptr;
    }
    method->call = light_method_call;
    method->function = function;
    method->argument_count = argument_count;
    method->name = name;
    method->self = self ? Py_NewRef(self) : nullptr;
    return (PyObject *)method;
}

static PyObject *light_method_bind(PyObject *object, PyObject *self, PyObject *) {
    LightMethod *method = (LightMethod *)object;
    if (!self || method->self) return Py_NewRef(object);
    return light_method_make(method->name, method->function, method->argument_count, self);
}

static void light_method_dealloc(PyObject *object) {
    PyObject *self = ((LightMethod *)object)->self;
    if (spare_method_count < sizeof spare_methods / sizeof *spare_methods) {
        spare_methods[spare_method_count++] = (LightMethod *)object;
    } else {
        PyObject_Free(object);
    }
    Py_XDECREF(self);
}

static PyObject *light_method(
    const char *name, PyObject *(*function)(PyObject *), Py_ssize_t argument_count) {
    PyTypeObject &type = light_method_type;
    if (!type.tp_name) {
        type.tp_name = "devmem._native.buffer.method";
        type.tp_basicsize = sizeof(LightMethod);
        type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL;
        type.tp_vectorcall_offset = offsetof(LightMethod, call);
        type.tp_call = PyVectorcall_Call;
        type.tp_descr_get = light_method_bind;
        type.tp_dealloc = light_method_dealloc;
        if (PyType_Ready(&type) < 0) return nullptr;
    }
    return light_method_make(name, function, argument_count, nullptr);
}

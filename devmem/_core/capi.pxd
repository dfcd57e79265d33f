cdef extern from *:
    """
    static inline PyObject *devmem_frame(void) {
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        return Py_NewRef(frame ? frame : Py_None);
    }
    static inline PyObject *devmem_parent(PyObject *frame) {
        PyObject *parent = (PyObject *)PyFrame_GetBack((PyFrameObject *)frame);
        return parent || PyErr_Occurred() ? parent : Py_NewRef(Py_None);
    }
    static inline PyObject *devmem_value(PyObject *variable) {
        PyObject *value;
        return PyContextVar_Get(variable, NULL, &value) ? NULL : value;
    }
    static inline PyObject *devmem_instance(PyObject *type) {
        static PyObject *no_arguments;
        if (!no_arguments && !(no_arguments = PyTuple_New(0))) return NULL;
        return ((PyTypeObject *)type)->tp_new((PyTypeObject *)type, no_arguments, NULL);
    }
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    #define devmem_frame_above(depth) devmem_frame()
    #define devmem_address(object) ((size_t)(object))
    #define devmem_code(frame) ((PyObject *)PyFrame_GetCode((PyFrameObject *)(frame)))
    #define devmem_offset(frame) PyFrame_GetLasti((PyFrameObject *)(frame))
    """
    bint is_finalizing "Py_IsFinalizing"()
    size_t address "devmem_address"(object)
    object frame_above "devmem_frame_above"(int depth)
    object parent_of "devmem_parent"(frame)
    object code_of "devmem_code"(frame)
    int offset_of "devmem_offset"(frame)
    object value_of "devmem_value"(variable)
    object instance_of "devmem_instance"(kind)
    object weak "PyWeakref_NewRef"(target, callback)

# Calls of the documented slots of a type, which save looking a name up for each array.

cdef extern from *:
    """
    #define devmem_instance(kind, args) ((PyTypeObject *)kind)->tp_new((PyTypeObject *)kind, args, NULL)
    #define devmem_set(descriptor, owner, value) Py_TYPE(descriptor)->tp_descr_set(descriptor, owner, value)
    #define devmem_get(descriptor, owner) Py_TYPE(descriptor)->tp_descr_get(descriptor, owner, NULL)
    """
    # `kind.__new__(kind, *arguments)`.
    object instance_of "devmem_instance"(kind, tuple arguments)
    # `descriptor.__set__(owner, value)` and `descriptor.__get__(owner)`.
    int set_field "devmem_set"(descriptor, owner, value) except -1
    object get_field "devmem_get"(descriptor, owner)

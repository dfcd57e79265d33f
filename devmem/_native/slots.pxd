cdef extern from *:
    """
    #define devmem_instance(kind, args) ((PyTypeObject *)kind)->tp_new((PyTypeObject *)kind, args, NULL)
    """
    # `kind.__new__(kind, *arguments)`, without looking the method up.
    object instance_of "devmem_instance"(kind, tuple arguments)

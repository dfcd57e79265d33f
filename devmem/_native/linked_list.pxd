from cpython.ref cimport PyObject


cdef extern from "linked_list.h":
    cdef cppclass Link:
        Link *prev
        Link *next
        void *owner
        bint alone()
        void append(Link &member)
        void unlink()


cdef extern from "Python.h":
    int PyList_Append(list target, PyObject *item) except -1


cdef inline list owners(Link *head, Py_ssize_t most=-1):
    """The Python objects in a list, oldest first. Appending runs no Python, so the list holds still."""
    return add_owners([], head, most)


cdef inline list add_owners(list found, Link *head, Py_ssize_t most=-1):
    cdef Link *link = head.next
    while link != head and len(found) != most:
        PyList_Append(found, <PyObject *>link.owner)
        link = link.next
    return found
